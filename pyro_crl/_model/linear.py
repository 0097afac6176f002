"""Linear Gaussian mechanisms: their prior, and a normal-gamma guide.

A latent that is left alone follows v_j = Σ_i w_ji v_i + b_j + ε_j / √λ_j, over its parents i. A target
follows N(m, 1/λ'), whatever its parents do. The prior is

    λ, λ' ~ Gamma(SHAPE, RATE)      w_ji ~ N(0, s_ji² λ_i / λ_j)      b, m ~ N(0, OFFSET_SCALE² / λ or λ')

where each s_ji is one of ``WEIGHT_SCALES``. So a weight is judged in units of the two latents' noise terms, and no
rescaling of a latent changes its prior.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .mechanisms import Family, Kind, MechanismGuide, by_environment
from .scale_mixtures import ScaleMixture
from .scm import SCM
from .sites import PriorHook, Sites, sample
from .transforms import times

SHAPE = 1.0  # of the Gamma prior on a precision. With the rate, it is worth two rows of variance 0.1
RATE = 0.1
# Faint, ordinary and very strong edges. Without faint ones, an edge that the rows can't rule out would look ruled out.
WEIGHT_SCALES = {0.2: 0.475, 1.0: 0.475, 5.0: 0.05}
OFFSET_SCALE = 10.0  # of the prior on an intercept or a target's mean, in noise terms: all but flat
WEIGHT_DRIFT = 0.025  # the least scale of a weight's drift, as a share of its child's spread over all rows


def active(graph: Tensor) -> Tensor:
    """Which of the (..., n, n + 1) coefficients a graph uses."""
    return pad(graph.mT, (0, 1), value=True)


class LinearSCM(SCM):
    """v = W v + offset + ε / √precision, where W has one row for each effect."""

    def __init__(self, weights: Tensor, offset: Tensor, precision: Tensor) -> None:
        self.weights, self.offset, self.precision = weights, offset, precision
        super().__init__(weights.shape[:-2], offset)

    def to_noise(self, value: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        residual = value - times(self.weights, parents) - self.offset
        return residual * self.precision.sqrt(), self.precision.log() / 2

    def from_noise(self, noise: Tensor, parents: Tensor) -> Tensor:
        return times(self.weights, parents) + self.offset + noise * self.precision.rsqrt()

    def unmix(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.to_noise(value, value)[0], torch.linalg.slogdet(self.slopes())[1]

    def slopes(self) -> Tensor:
        return self.precision.sqrt()[..., None] * (torch.ones_like(self.offset).diag_embed() - self.weights)

    def solve(self, noise: Tensor) -> Tensor:
        return times(self._total_effects(), self.offset + noise * self.precision.rsqrt())

    def strengths(self) -> Tensor:
        """(..., n, n): the weight of i → j, times the standard deviation of i, over that of j's noise."""
        variance = (self._total_effects().square() / self.precision[..., None, :]).sum(-1)
        return self.weights.mT * (variance[..., None] * self.precision[..., None, :]).sqrt()

    def influences(self, edges: Tensor) -> Tensor:
        return self.strengths().square().log1p().reshape(edges.shape) / 2

    def _total_effects(self) -> Tensor:
        return (torch.eye(self.event_shape[0]).to(self.weights) - self.weights).inverse()


class LinearGaussian(Family):
    """The prior above."""

    kind: Kind = "linear"
    ones: Tensor
    mixture: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        self.register_buffer("ones", torch.ones(n), persistent=False)
        self.register_buffer("mixture", torch.tensor(list(WEIGHT_SCALES.items())), persistent=False)

    def base(self, prior: PriorHook) -> Sites:
        precision = sample(prior, "precision", dist.Gamma(SHAPE * self.ones, RATE * self.ones), 1)
        scales, shares = self.mixture.T.to(precision)
        by_cause = pad(precision.sqrt()[..., None] * scales, (0, 0, 0, 1), value=OFFSET_SCALE)
        spread = by_cause[..., None, :, :] * precision.rsqrt()[..., None, None]
        return {
            "precision": precision,
            "coefficients": sample(prior, "coefficients", ScaleMixture(spread, shares), 2),
        }

    def intervened(self, prior: PriorHook) -> Sites:
        precision = sample(prior, "intervened_precision", dist.Gamma(SHAPE * self.ones, RATE * self.ones), 1)
        mean = sample(prior, "intervened_mean", dist.Normal(0.0, OFFSET_SCALE * precision.rsqrt()), 1)
        return {"intervened_precision": precision, "intervened_mean": mean}

    def latents(self, parameters: Sites, graph: Tensor, targeted: Tensor) -> SCM:
        return self.linear(parameters, graph, targeted)

    def linear(self, parameters: Sites, graph: Tensor, targeted: Tensor) -> LinearSCM:
        coefficients = parameters["coefficients"]
        return LinearSCM(
            coefficients[..., :-1] * (graph.mT & ~targeted[..., None]),
            torch.where(targeted, parameters["intervened_mean"], coefficients[..., -1]),
            torch.where(targeted, parameters["intervened_precision"], parameters["precision"]),
        )

    def guide(self, copies: int, n_environments: int) -> "LinearGuide":
        return LinearGuide(copies, n_environments, len(self.ones))


class LinearGuide(MechanismGuide):
    """A normal-gamma posterior for each mechanism.

    SVI moves the locations. The spreads are buffers, which :func:`.conjugate.posterior` sets. Whatever a
    graph or a target leaves unused stays wide.
    """

    shape: Tensor
    scale_tril: Tensor
    rows: Tensor

    def __init__(self, copies: int, n_environments: int, n: int) -> None:
        super().__init__()
        self.coefficients = nn.Parameter(torch.zeros(copies, n, n + 1))
        self.log_precision = nn.Parameter(torch.zeros(copies, 1, n))
        self.intervened_mean = nn.Parameter(torch.zeros(copies, n_environments, n))
        self.intervened_log_precision = nn.Parameter(torch.zeros(copies, n_environments, n))
        self.register_buffer("shape", torch.ones(copies, n))
        self.register_buffer("scale_tril", torch.eye(n + 1).repeat(copies, n, 1, 1))
        self.register_buffer("rows", torch.ones(copies, n_environments, 1))

    def centre(self, copy: Tensor, environment: Tensor) -> dict[str, Tensor]:
        return {
            "precision": self.log_precision[copy, 0].exp(),
            "coefficients": self.coefficients[copy],
            "intervened_precision": self.intervened_log_precision[copy, environment].exp(),
            "intervened_mean": self.intervened_mean[copy, environment],
        }

    @torch.no_grad()
    def take(self, other: "LinearGuide", copies: Tensor, latent: int) -> None:
        """Give one latent, in these copies, its mechanisms from all copies of another guide."""
        for name in ("coefficients", "shape", "scale_tril"):
            getattr(self, name)[copies, latent] = getattr(other, name)[:, latent]
        for name in ("log_precision", "intervened_mean", "intervened_log_precision"):
            getattr(self, name)[copies, :, latent] = getattr(other, name)[..., latent]

    def base(self, copy: Tensor, graph: Tensor) -> None:
        shape = self.shape[copy]
        rate = shape / self.log_precision[copy, 0].exp()
        precision = pyro.sample("precision", dist.Gamma(shape, rate).to_event(1))
        scale_tril = self.scale_tril[copy] * precision.rsqrt()[..., None, None]
        normal = dist.MultivariateNormal(self.coefficients[copy] * active(graph), scale_tril=scale_tril)
        pyro.sample("coefficients", normal.to_event(1))

    def intervened(self, copy: Tensor, targeted: Tensor) -> None:
        rows = by_environment(self.rows, copy) * targeted
        shape = SHAPE + rows / 2
        rate = torch.where(targeted, shape / by_environment(self.intervened_log_precision, copy).exp(), RATE)
        precision = pyro.sample("intervened_precision", dist.Gamma(shape, rate).to_event(1))
        mean = by_environment(self.intervened_mean, copy) * targeted
        spread = (precision * (rows + OFFSET_SCALE**-2)).rsqrt()
        pyro.sample("intervened_mean", dist.Normal(mean, spread).to_event(1))
