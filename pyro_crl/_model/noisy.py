"""Measurements with noise: the latents give a code, which the instruments read."""

import math

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from .encoder import Encoder
from .instruments import Instruments, Readings
from .observation import Behind, Environment

DRAWS = 128  # for importance sampling; a budget
FILLINGS = 10  # a budget: steps towards the missing values that agree with the code that they give
DEFENSIVE_SCALE = 3.0  # of half of the proposal, which bounds the weights where the guide is too narrow


class Variational(nn.Module):
    """The noisy counterpart of a reduction, which all graphs share: the instruments, and their guide.

    Inference knows the law of the readings only through the last four methods. They take rows in the user's units, and
    a signal in those of the standardised columns.
    """

    mean: Tensor
    scale: Tensor
    even = True  # whether a column's readings all have the same efficiency

    def __init__(self, n_environments: int, d: int, n: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(d))
        self.register_buffer("scale", torch.ones(d))
        self.instruments = Instruments(n_environments, d, n)
        self.encoder = Encoder(n_environments, d, n)

    def standardise(self, x: Tensor) -> Tensor:
        return (x[..., : len(self.mean)] - self.mean) / self.scale

    def prepared(self, x: Tensor, covariates: Tensor) -> Tensor:
        """The rows that the other methods take, from values that are less the effects of these covariates."""
        return x

    def like(self, readings: Readings, x: Tensor) -> Readings:
        """The law of the readings of rows that have the covariates of these."""
        return readings

    def guide(self, x: Tensor, environment: Tensor | None = None) -> dist.MultivariateNormal:
        """The encoder is shown the signal that it expects, in place of a missing value."""
        given = self.standardise(x)
        standard = given.nan_to_num()
        with torch.no_grad():
            for _ in range(FILLINGS if given.isnan().any() else 0):
                expected = self.instruments.signal(self.encoder(self.encoder.features(standard)).mean)
                standard = torch.where(given.isnan(), expected, given)
        return self.encoder(self.encoder.features(standard), environment)

    def readings(self, code: Tensor, environments: Tensor | slice = slice(None)) -> Readings:
        """The law of (..., environments, rows, d) values in the user's units."""
        return self.readings_of(self.instruments.signal(code), environments)

    def readings_of(self, signal: Tensor, environments: Tensor | slice = slice(None)) -> Readings:
        """Likewise, given their signal."""
        return self.instruments.readings(signal, environments).in_units(self.mean, self.scale)

    def log_likelihood(self, x: Tensor, signal: Tensor) -> Tensor:
        """Of (environments, rows, d) values, up to a constant."""
        return self.instruments.readings(signal).log_prob(self.standardise(x).to(signal))

    def residuals(self, x: Tensor, signal: Tensor) -> Tensor:
        """For a step of Fisher scoring, in the signal's units. A missing value's is 0."""
        return (self.standardise(x) - signal).nan_to_num()

    def efficiency(self, signal: Tensor, x: Tensor) -> Tensor:
        """Each reading's Fisher information on its signal, over that of normal noise of the same scale."""
        return signal.new_ones(signal.shape[-1])


class Noisy(Behind):
    """A mixing from latents to codes, and noisy instruments. A row's latents are those of its expected code."""

    reduction: Variational

    def prepared(self, x: Tensor, known: Tensor | None) -> Tensor:
        return x if known is None else self.reduction.prepared(super().prepared(x, known), known[..., :-1])

    def observe(self, latents: dist.TorchDistribution, graph: Tensor, x: Tensor | None) -> Tensor:
        return pyro.sample("x", self.reduction.readings(self._sample_code(latents, graph)), obs=x)

    def guess(self, x: Tensor, graph: Tensor) -> None:
        self._guess_code(self.reduction.guide(x, torch.arange(len(x), device=x.device)[:, None]), graph)

    def estimate(self, x: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        return self.mixing.estimate(self.reduction.guide(x).mean, graph, environment)

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        signal = self.reduction.instruments.signal(self.mixing.mix(z, graph, environment))
        return self.reduction.mean + self.reduction.scale * signal

    def measure(
        self,
        z: Tensor,
        graph: Tensor,
        environment: int | None,
        perturbed: Tensor | None = None,
        like: Tensor | None = None,
    ) -> Tensor:
        place = slice(0, 1) if environment is None else slice(environment, environment + 1)
        readings = self.reduction.readings(self.mixing.mix(z, graph, environment), place)
        readings = readings.clamping(torch.nan) if environment is None else readings
        if like is None:
            return readings.sample()
        x = self.reduction.like(readings, like).sample()
        return torch.cat([x, like[..., self.n_columns :].expand(*x.shape[:-1], -1)], -1)

    def candidates(self, x: Tensor, graph: Tensor) -> tuple[Tensor, Tensor]:
        """A column that is constant in these rows is taken to be clamped."""
        guide, values = self.reduction.guide(x), x[:, : self.n_columns]
        clamps = torch.where((values == values[0]).all(0), values[0], torch.nan)
        wide = dist.MultivariateNormal(guide.mean, scale_tril=DEFENSIVE_SCALE * guide.scale_tril)
        codes = torch.cat([proposal.sample(torch.Size([DRAWS // 4])) for proposal in (guide, wide)])
        laws = (self.reduction.like(self.reduction.readings(code[None], slice(1)), x) for code in codes)
        fits = [law.clamping(clamps).log_prob(values) for law in laws]
        z, log_det = self.mixing.unmix(codes, graph)
        return z, torch.cat(fits) + log_det - guide.log_prob(codes).logaddexp(wide.log_prob(codes))

    def log_density(
        self, latents: dist.TorchDistribution, graph: Tensor, x: Tensor, environment: int
    ) -> Tensor:
        """Half of the draws are the guide's. The rest suit rows of any environment, in case these are foreign."""
        own, unknown = self.reduction.guide(x, graph.new_tensor(environment)), self.reduction.guide(x)
        wide = dist.MultivariateNormal(unknown.mean, scale_tril=DEFENSIVE_SCALE * unknown.scale_tril)
        total = x.new_full((), -torch.inf)
        for proposal in [own, wide] * (DRAWS // 2):
            code = proposal.sample()
            joint = self.mixing.log_density(latents, graph, code, environment)
            law = self.reduction.like(self.reduction.readings(code, slice(environment, environment + 1)), x)
            joint = joint + law.log_prob(x[..., : self.n_columns])
            total = total.logaddexp(joint - own.log_prob(code).logaddexp(wide.log_prob(code)))
        return total - math.log(DRAWS / 2)
