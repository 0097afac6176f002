"""What the mechanisms leave out: a small drift of each environment, and noise terms with heavy tails.

In environment e, the noise terms ε of the SCM follow

    (I + D_e) ε + d_e  ~  independent Student t with ν degrees of freedom and variance 1

with D_e lower triangular. The prior of the entries of D_e and d_e has heavy tails too, so that one misfit does not
widen all else, and its scale is itself unknown. Each latent has its own ν.
"""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .scale_mixtures import ScaleMixture
from .sites import PriorHook, Sites, sample
from .transforms import Colouring

# The prior on the drift's scale, in standard deviations of a noise term: half of its mass is on next to none.
# That is not 0, as a flow also errs in finer ways than the residual layer's, which more rows hardly shrink.
DRIFT_SCALES = {0.01: 0.5, 0.025: 0.125, 0.05: 0.125, 0.12: 0.125, 0.3: 0.125}
# Each latent multiplies that scale by a factor, whose inverse square is χ² with this many degrees of freedom.
FACTOR_FREEDOM = 1.0
# Each entry multiplies it by one of these, which together are much like a t₄ with a variance of 1.
ENTRY_FACTORS = {0.55: 0.5, 0.95: 0.42, 2.0: 0.074, 5.0: 0.0058, 20.0: 0.0002}
# A drift as large as an intervention is an intervention, so no entry's scale exceeds this.
LARGEST_SCALE = 0.5
TAILS_SCALE = 0.7  # of the normal prior on the parameter of ν


class Drift(nn.Module):
    """The sites of the drift and the tails, for environments with these (E, n) targets.

    An environment's ``drift`` lists the entries of [D_e, d_e] that may differ from 0, row by row.
    """

    table: Tensor
    factors: Tensor
    entries: Tensor
    places: Tensor
    free: Tensor

    def __init__(self, targets: Tensor) -> None:
        super().__init__()
        used = used_entries(targets.shape[1])
        # The first environment to leave a latent alone defines its scale. Were that free, shrinking the latent
        # everywhere would excuse any weight on it.
        first = ~targets & ((~targets).cumsum(0) == 1)
        buffers = {
            "table": torch.tensor(list(DRIFT_SCALES.items())),
            "factors": torch.tensor(list(ENTRY_FACTORS.items())),
            "entries": used.flatten().nonzero()[:, 0],
            "places": used.flatten().cumsum(0) - 1,
            "free": pad(~first.diag_embed(), (0, 1), value=True)[:, None, used],
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def shared_sites(self, prior: PriorHook) -> Sites:
        n = math.isqrt(len(self.places))
        half = self.table.new_full((n,), FACTOR_FREEDOM / 2)
        return {
            "drift_scale": sample(prior, "drift_scale", dist.Categorical(self.table[:, 1])),
            "drift_precision": sample(prior, "drift_precision", dist.Gamma(half, half), 1),
            "tails": sample(prior, "tails", dist.Normal(0 * half, TAILS_SCALE), 1),
        }

    def environment_sites(self, prior: PriorHook, sites: Sites) -> Sites:
        # Either of two latents can make their noise terms correlate, so their variances add.
        scales = self._unbounded(sites)
        pairs = scales[..., None].hypot(scales[..., None, :]).tril(-1) + scales.diag_embed()
        entries = torch.cat([pairs, scales[..., None]], -1).flatten(-2).index_select(-1, self.entries)
        law = ScaleMixture(_bounded(entries[..., None] * self.factors[:, 0]), self.factors[:, 1])
        return {"drift": sample(prior, "drift", law, 1) * self.free[sites["environments"]]}

    def scales(self, sites: Sites) -> Tensor:
        """(..., n): the scale of each latent's drift."""
        return _bounded(self._unbounded(sites))

    def _unbounded(self, sites: Sites) -> Tensor:
        return self.table[sites["drift_scale"][..., None], 0] * sites["drift_precision"].rsqrt()

    def transform(self, sites: Sites) -> Colouring:
        n = math.isqrt(len(self.places))
        maps = sites["drift"].index_select(-1, self.places).unflatten(-1, (n, n + 1))
        return Colouring(maps[..., :n].tril() + torch.eye(n).to(maps), maps[..., n])


def _bounded(scales: Tensor) -> Tensor:
    return (scales**-2 + LARGEST_SCALE**-2).rsqrt()


def used_entries(n: int) -> Tensor:
    """(n, n + 1) booleans: the lower triangle, and the shift."""
    return pad(torch.ones(n, n, dtype=torch.bool).tril(), (0, 1), value=True)


def freedom_of(tails: Tensor) -> Tensor:
    """ν, from its parameter. At 0 a noise term is nearly normal, and at 1.1 it is t₃."""
    return 2 + 30 * (-3 * tails.clamp(-4, 2)).exp()


class HeavyTailed(dist.TorchDistribution):
    """Student's t with a variance of 1. Torch's own loses its precision at many degrees of freedom."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}
    support = dist.constraints.real

    def __init__(self, tails: Tensor) -> None:
        self.freedom = freedom_of(tails)
        super().__init__(tails.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.freedom)

    @property
    def variance(self) -> Tensor:
        return torch.ones_like(self.freedom)

    def log_prob(self, value: Tensor) -> Tensor:
        freedom, wide = self.freedom, self.freedom.double()  # the difference of two large log-gammas
        constant = ((wide + 1) / 2).lgamma() - (wide / 2).lgamma() - (math.pi * (wide - 2)).log() / 2
        return constant.to(value) - (freedom + 1) / 2 * (value.square() / (freedom - 2)).log1p()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return dist.StudentT(self.freedom, 0, (1 - 2 / self.freedom).sqrt()).sample(torch.Size(sample_shape))
