"""A screen's measurements: the latents give a code, which the columns follow along with much else."""

import math
from typing import cast

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor, nn

from .column_laws import ColumnLaw, law_of
from .escapes import Escaping
from .factors import Factors
from .observation import Behind, Environment
from .surface import Background, Surface

DRAWS = 32  # for importance sampling; a budget
PROPOSAL_SCALE = 1.5  # relative to the Laplace approximation's, so that the weights have light tails
VALUES_AT_ONCE, MOST_ROWS = 1 << 18, 512  # budgets of a block of rows


class Readout(nn.Module):
    """The fitted columns, which all graphs share. Rows are (..., d + c + 1), as in :mod:`.factors`.

    Attributes:
        mean, scale: (d,), which standardise continuous values.
        limits: (2, d), at which those clip, in the user's units. None if none does.
        places: (J, 2), the environment and the column of each direct effect.
        direct: (J, 2), what it adds to the signal of a perturbed row, and on average over all rows.
        examples: (·, c + 1), the covariates and log sizes of some rows, which simulated rows are given.
    """

    mean: Tensor
    scale: Tensor
    limits: Tensor | None
    loadings: Tensor
    dispersion: Tensor
    places: Tensor
    direct: Tensor
    examples: Tensor

    def __init__(
        self, counts: bool, relative: bool, surface: Surface, limits: Tensor | None = None, **buffers: Tensor
    ) -> None:
        super().__init__()
        self.counts, self.relative, self.surface = counts, relative, surface
        self.register_buffer("limits", limits)
        for name, value in buffers.items():
            self.register_buffer(name, value.clone())

    @property
    def law(self) -> ColumnLaw:
        return law_of(self.counts, None if self.limits is None else (self.limits - self.mean) / self.scale)

    @property
    def factors(self) -> Factors:
        return Factors(self.law, self.loadings, self.dispersion, len(self.surface.weights), 0, self.relative)

    def effects(self, environment: int | None) -> Tensor:
        """(2, d), as in ``direct``."""
        own = self.places[:, 0] == (-1 if environment is None else environment)
        return self.direct.new_zeros(2, len(self.mean)).index_copy(1, self.places[own, 1], self.direct[own].T)

    def apart(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised measurements, and what is known."""
        return (rows[..., : len(self.mean)] - self.mean) / self.scale, rows[..., len(self.mean) :]

    def signal(self, hidden: Tensor, known: Tensor, direct: Tensor | float) -> Tensor:
        """Of a code and a background. If sizes are the rows' totals, the columns share those out."""
        hidden = self.surface(*hidden.tensor_split([self.surface.n], -1))
        known = known.expand(*hidden.shape[:-1], -1)
        signal = self.factors.signal(nn.functional.pad(hidden, (0, int(self.relative))), known, 0.0) + direct
        return signal.log_softmax(-1) + known[..., -1:] if self.relative else signal

    def readings(self, signal: Tensor) -> dist.TorchDistribution:
        """The law of each value, in the user's units."""
        return self.law.distribution(signal, self.dispersion, self.mean, self.scale)

    def posterior(self, rows: Tensor, direct: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the covariance of the code and the background, for (rows, ·) values."""
        factors, found = self.factors, []
        precision = factors.precision(self.surface.reach)
        for part in rows.split(min(MOST_ROWS, max(16, VALUES_AT_ONCE // len(self.mean)))):
            mode, covariance = factors.posterior(*self.apart(part), direct, precision)
            evidence = factors.evidence(mode, covariance, precision.new_zeros(factors.hidden), precision)
            found.append(self.surface.posterior(evidence))
        mode, covariance = (torch.cat(each) for each in zip(*found, strict=True))
        return mode, covariance

    def guide(self, rows: Tensor, environment: int | None = None) -> dist.MultivariateNormal:
        """Over the code of (..., ·) rows."""
        (mode, covariance), n = (
            self.posterior(rows.flatten(0, -2), self.effects(environment)[1]),
            self.surface.n,
        )
        root = torch.linalg.cholesky(covariance[:, :n, :n]).unflatten(0, rows.shape[:-1])
        return dist.MultivariateNormal(mode[:, :n].unflatten(0, rows.shape[:-1]), scale_tril=root)


class Screen(Behind):
    """A mixing from latents to codes, and their readout. A row's latents are those of its expected code."""

    reduction: Readout

    def prepared(self, x: Tensor, known: Tensor | None) -> Tensor:
        if known is None:
            known = x.new_zeros(*x.shape[:-1], self.reduction.examples.shape[1])
            known[..., -1] = x.nansum(-1).log() if self.reduction.counts else 0
        return torch.cat([x, known], -1)

    def observe(self, latents: dist.TorchDistribution, graph: Tensor, x: Tensor | None) -> Tensor:
        assert isinstance(latents, Escaping)
        readout, (environments, rows) = self.reduction, latents.batch_shape[-2:]
        perturbed = pyro.sample(
            "perturbed", dist.Bernoulli(logits=-latents.log_odds), infer={"enumerate": "parallel"}
        )
        code = self._sample_code(latents.given(perturbed), graph)
        background = pyro.sample("background", Background(readout.surface)).expand(*code.shape[:-1], -1)
        known = self._known(environments, rows) if x is None else readout.apart(x)[1]
        direct = torch.stack([readout.effects(e)[:1] for e in range(environments)]) * perturbed[..., None]
        law = readout.readings(readout.signal(torch.cat([code, background], -1), known, direct))
        if x is None:
            return pyro.sample("x", law.to_event(1))
        x = x[..., : self.n_columns]
        pyro.sample("x", law.mask(~x.isnan()).to_event(1), obs=x.nan_to_num())
        return x

    def guess(self, x: Tensor, graph: Tensor) -> None:
        found = [self.reduction.posterior(rows, self.reduction.effects(e)[1]) for e, rows in enumerate(x)]
        (mode, covariance), n = (
            (torch.stack(each) for each in zip(*found, strict=True)),
            self.reduction.surface.n,
        )
        root = torch.linalg.cholesky(covariance)
        code = self._guess_code(_normal(mode[..., :n], root[..., :n, :n]), graph)
        standard = torch.linalg.solve_triangular(
            root[..., :n, :n], (code - mode[..., :n])[..., None], upper=False
        )
        pyro.sample(
            "background", _normal(mode[..., n:] + (root[..., n:, :n] @ standard)[..., 0], root[..., n:, n:])
        )

    def estimate(self, x: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        """The environment takes its direct effects away."""
        mode = self.reduction.posterior(
            x.flatten(0, -2), self.reduction.effects(cast(int | None, environment))[1]
        )[0]
        return self.mixing.estimate(mode[:, : self.reduction.surface.n].unflatten(0, x.shape[:-1]), graph)

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        """The expected measurements of an average row."""
        readout = self.reduction
        hidden = nn.functional.pad(self.mixing.mix(z, graph), (0, len(readout.surface.state_root)))
        return readout.readings(readout.signal(hidden, readout.examples.mean(0), 0.0)).mean

    def measure(
        self,
        z: Tensor,
        graph: Tensor,
        environment: int | None,
        perturbed: Tensor | None = None,
        like: Tensor | None = None,
    ) -> Tensor:
        readout, code = self.reduction, self.mixing.mix(z, graph)
        background = Background(readout.surface).sample(code.shape[:-1])
        known = (
            self._known(*code.shape[:-1])
            if like is None
            else readout.apart(like)[1].expand(*code.shape[:-1], -1)
        )
        direct = readout.effects(environment)[0] * (1 if perturbed is None else perturbed[..., None])
        x = readout.readings(readout.signal(torch.cat([code, background], -1), known, direct)).sample()
        return torch.cat([x, known], -1)

    def candidates(self, x: Tensor, graph: Tensor) -> tuple[Tensor, Tensor]:
        codes, log_weights = self._proposed(x, self.reduction.effects(None)[0])
        z, log_det = self.mixing.unmix(codes, graph)
        return z, log_weights + log_det

    def log_density(
        self, latents: dist.TorchDistribution, graph: Tensor, x: Tensor, environment: int
    ) -> Tensor:
        """The background is integrated out as a normal by Laplace's method, and the code by importance sampling."""
        assert isinstance(latents, Escaping)
        terms, direct = [], self.reduction.effects(environment)[0]
        proposals = [self._proposed(x, effects) for effects in (direct, 0 * direct)[: 1 + bool(direct.any())]]
        for part, (codes, log_weights) in enumerate([proposals[0], proposals[-1]]):
            z, log_det = self.mixing.unmix(codes[:, None, None], graph.new_zeros(()))
            terms.append((latents.parts(z)[part] + log_det)[:, :, 0] + log_weights[:, None])
        return torch.cat(terms).logsumexp(0) - math.log(DRAWS)

    def _proposed(self, rows: Tensor, direct: Tensor) -> tuple[Tensor, Tensor]:
        """(DRAWS, rows, n) codes, and their log-likelihoods less the proposal's log-density."""
        readout, n, prior = self.reduction, self.reduction.surface.n, self.reduction.surface.precision
        (mode, covariance), x = readout.posterior(rows, direct), rows[:, : self.n_columns]
        law, root = (
            readout.readings(readout.signal(mode, readout.apart(rows)[1], direct)),
            torch.linalg.cholesky(covariance),
        )
        marginal = (law.log_prob(x.nan_to_num()) * ~x.isnan()).sum(1) + root.diagonal(
            dim1=1, dim2=2
        ).log().sum(1)
        standard = PROPOSAL_SCALE * mode.new_empty(DRAWS, len(mode), n).normal_()
        codes = mode[:, :n] + (root[:, :n, :n] @ standard[..., None])[..., 0]
        # The likelihood is the normal posterior over the normal prior that it was found under.
        squares = (codes @ prior[:n, :n] * codes).sum(-1) - (mode @ prior * mode).sum(-1)
        ratio = (squares - standard.square().sum(-1) * (1 - PROPOSAL_SCALE**-2)) / 2
        return codes, marginal + ratio + n * math.log(PROPOSAL_SCALE * math.sqrt(2 * math.pi))

    def _known(self, *shape: int) -> Tensor:
        examples = self.reduction.examples
        return examples[torch.randint(len(examples), shape, device=examples.device)]


def _normal(mean: Tensor, root: Tensor) -> TorchDistributionMixin:
    """Torch's own can't have no dimensions."""
    return (
        dist.MultivariateNormal(mean, scale_tril=root) if mean.shape[-1] else dist.Normal(mean, 1).to_event(1)
    )
