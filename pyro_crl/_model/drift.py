"""What the mechanisms leave out: a small drift of each environment, and noise terms with heavy tails.

In environment e, the noise terms ε of the SCM follow

    (I + D_e) ε + d_e  ~  independent Student t with ν degrees of freedom and variance 1

with D_e lower triangular. The entries of D_e and d_e are Student t too, so that one misfit does not
widen all else, and their scale is itself unknown. Each latent has its own ν.
"""

import math
from collections.abc import Sequence
from copy import copy as shallow_copy
from typing import Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .scm import SCM

# The prior on the drift's scale, in standard deviations of a noise term: half of its mass is on next to none.
# That is not 0, as a flow also errs in finer ways than the residual layer's, which more rows hardly shrink.
DRIFT_SCALES = {0.01: 0.5, 0.025: 0.125, 0.05: 0.125, 0.12: 0.125, 0.3: 0.125}
# Each latent multiplies that scale by a factor, whose inverse square is χ² with this many degrees of freedom.
FACTOR_FREEDOM = 1.0
DRIFT_FREEDOM = 4.0  # of each entry's t prior: the heaviest tails that leave its variance well defined
# Each weight, and each coefficient of a further term, has a normal drift that all environments and graphs share. It
# stands for errors of the flow that the residual layer misses. Without it those pass for edges, given 10,000 rows an
# environment. A weight's scale is a share of its child's spread over all rows: a flow can add a parent to a latent
# wherever that latent's intervention has no rows. A term's scale is that of its first function, and its rougher ones
# drift by as much in effect.
WEIGHT_DRIFT, TERM_DRIFT = 0.025, 0.07
# A mixing whose n² slopes drift by s between environments is curved within them too, and that acts as an error in each
# latent. A quadratic would give it (n s)² / 8 of a noise term's variance. Flows that fall short leave about this share.
LATENT_ERROR = 1 / 3
# A tolerance. Such a drift hides any effect that the prior expects, and a far wider one magnifies the rounding in the
# information until that is not positive definite.
WIDEST_DRIFT = 30.0
TAILS_SCALE = 0.7  # of the normal prior on the parameter of ν


def entry_scales(scales: Tensor) -> Tensor:
    """The (n, n + 1) prior scale of [D_e, d_e], from the (n,) scale of each latent's drift.

    Either of two latents can make their noise terms correlate, so their variances add.
    """
    pairs = scales[:, None].hypot(scales).tril(-1)
    return torch.cat([pairs + scales.diag(), scales[:, None]], 1)


def spurious_effects(effects: Tensor, scales: Tensor) -> Tensor:
    """The (n, n) prior scale of the effects that errors in the latents fake.

    If k is measured with an error of variance r, a path j → k → i passes for a shortcut j → i of r times the product of
    its fitted effects. A fork j ← k → i leaves as much covariance between the residuals of j and i, of which each
    direction takes half. An edge k → i leaves r times its effect between the residuals of k and i, as the child tells
    of its parent's error, and half of that passes for i → k.

    ``effects`` has a row for each child, and ``scales`` is that of each latent's drift.
    """
    errors, squares = LATENT_ERROR * (len(scales) * scales).square(), effects.square()
    passed = squares * errors.square()
    return (passed @ (squares + squares.T / 4) + passed.T / 4).sqrt().clamp(max=WIDEST_DRIFT)


def free_entries(targets: Tensor) -> Tensor:
    """(E, n, n + 1) booleans, from (E, n) targets: all but each latent's scale in one environment.

    The first to leave it alone defines the latent's scale. Were that free, shrinking the latent everywhere
    would excuse any weight on it.
    """
    first = ~targets & ((~targets).cumsum(0) == 1)
    return pad(~first.diag_embed(), (0, 1), value=True)


def freedom_of(tails: Tensor) -> Tensor:
    """ν, from its parameter. At 0 a noise term is nearly normal, and at 1.1 it is t₃."""
    return 2 + 30 * (-3 * tails.clamp(-4, 2)).exp()


def noise_density(noise: Tensor, tails: Tensor) -> Tensor:
    """The log-density of (..., n) drifted noise terms."""
    freedom = freedom_of(tails)
    wide = freedom.double()  # the difference of two large log-gammas
    constant = (((wide + 1) / 2).lgamma() - (wide / 2).lgamma() - (math.pi * (wide - 2)).log() / 2).to(noise)
    return (constant - (freedom + 1) / 2 * (noise.square() / (freedom - 2)).log1p()).sum(-1)


def draw_noise(tails: Tensor) -> Tensor:
    """A noise term for each of these tails."""
    freedom = freedom_of(tails)
    return dist.StudentT(freedom, 0, (1 - 2 / freedom).sqrt()).sample()


class Scale(nn.Module):
    """The prior of a scale that takes one of a few values."""

    table: Tensor

    def __init__(self, name: str, prior: dict[float, float]) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("table", torch.tensor(list(prior.items())), persistent=False)

    def forward(self, value: Tensor) -> None:
        """Its site, observed at the value that was fitted."""
        levels, probs = self.table.T
        pyro.sample(self.name, dist.Categorical(probs), obs=(levels - value).abs().argmin())


class Drift(nn.Module):
    """Point estimates of every environment's drift, in units of its prior, for all graphs or for each."""

    scale: Tensor
    factors: Tensor

    def __init__(self, copies: int, n_environments: int, n: int) -> None:
        super().__init__()
        self.standard = nn.Parameter(torch.zeros(copies, n_environments, n, n + 1))
        self.tails = nn.Parameter(torch.zeros(copies, 1, n))
        self.scale_prior = Scale("drift_scale", DRIFT_SCALES)
        self.register_buffer("scale", torch.zeros(()))
        self.register_buffer("factors", torch.ones(n))

    def forward(self, graph: Tensor) -> tuple[Tensor, Tensor]:
        """The sites of the prior. Returns [D_e, d_e], placed in the environments' plate, and the tails."""
        copy = graph if len(self.standard) > 1 else graph.new_zeros(())
        self.scale_prior(self.scale)
        half = torch.full_like(self.factors, FACTOR_FREEDOM / 2)
        pyro.sample("drift_precision", dist.Gamma(half, half).to_event(1), obs=self.factors**-2)
        entry = dist.StudentT(DRIFT_FREEDOM, self.scale.new_zeros(()), math.sqrt(1 - 2 / DRIFT_FREEDOM))
        pyro.sample("drift", entry.expand(self.standard.shape[1:]).to_event(), obs=self.standard[copy])
        environment = torch.arange(self.standard.shape[1], device=copy.device)[:, None]
        tails = dist.Normal(torch.zeros_like(self.factors), TAILS_SCALE).to_event()
        return self.maps[copy, environment], pyro.sample("tails", tails, obs=self.tails[copy, 0])

    @property
    def maps(self) -> Tensor:
        return self.standard * entry_scales(self.scale * self.factors)

    @torch.no_grad()
    def set(self, scale: float, factors: Tensor, maps: Tensor, tails: Tensor) -> None:
        self.tails.copy_(tails[:, None])
        self.scale.fill_(scale)
        self.factors.copy_(factors)
        entries = entry_scales(scale * factors)
        self.standard.copy_(torch.where(entries > 0, maps / entries, 0))


class Drifted(dist.TorchDistribution):
    """The latents of an SCM, under a (..., 1, n, n + 1) drift. The SCM may have cycles."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}
    support = dist.constraints.real_vector

    def __init__(self, scm: SCM, drift: Tensor, tails: Tensor) -> None:
        self.scm, self.shift, self.tails = scm, drift[..., -1], tails
        self.linear = (drift[..., :-1] + torch.ones_like(self.shift).diag_embed()).squeeze(-3)
        super().__init__(torch.broadcast_shapes(scm.batch_shape, drift.shape[:-2]), scm.event_shape, False)

    def log_prob(self, value: Tensor) -> Tensor:
        noise, log_det = self.scm.unmix(value)
        stretch = self.linear.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1, keepdim=True)
        return noise_density(noise @ self.linear.mT + self.shift, self.tails) + log_det + stretch

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = draw_noise(self.tails.expand(self.shape(torch.Size(sample_shape))))
        return self.scm.solve((noise - self.shift) @ self.linear.inverse().mT)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:
        wider = shallow_copy(self)
        wider._batch_shape = torch.Size(batch_shape)
        return wider
