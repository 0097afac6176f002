"""The mixing that all graphs share: each environment's offsets, a normalizing flow, and a residual layer."""

import math

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from .drift import Scale
from .flow import Flow
from .observation import Environment, Observation, by_copy
from .residual import Residual, invert

# The prior on the scale of the offsets, in standard deviations of a column: most instruments hold steady.
OFFSET_SCALES = {0.0: 0.8, 0.03: 0.1, 0.15: 0.1}
# The log-odds of a row being an outlier are normal, so that their share is likely to be from 0.005% to 10%.
OUTLIER_MEAN, OUTLIER_SCALE = -6.0, 2.0
OUTLIER_WIDTH = 2.0  # of the t₄ law of an outlier's code, in standard deviations over all rows
VALUES_AT_ONCE = 1 << 22  # bounds the memory of the residual layer's features


def with_outliers(log_density: Tensor, codes: Tensor, standard: Tensor) -> tuple[Tensor, Tensor]:
    """The log of a row's density times its chance of being ordinary, and of the same for an outlier.

    ``standard`` is the log-odds of an outlier, in units of their prior.
    """
    n, log_odds = codes.shape[-1], OUTLIER_MEAN + OUTLIER_SCALE * standard
    width = 4 * OUTLIER_WIDTH**2
    constant = math.lgamma(2 + n / 2) - n / 2 * math.log(math.pi * width)
    outlying = constant - (2 + n / 2) * (codes.square().sum(-1) / width).log1p()
    return log_density + logsigmoid(-log_odds), outlying + logsigmoid(log_odds)


class Mixing(Observation):
    """z = Θ φ(flow(code − offset)), for all graphs; or as C copies, one for each.

    Rows of no known environment have no offset.

    Attributes:
        weights: (C, n, n + 1 + K), the residual layer's Θ.
        scales: (n, K), the prior scale of its cosines' weights.
        offsets: (C, E, n), in units of ``offset_scale``.
        movable: (E,) booleans, false for the one environment that the others' offsets are measured from.
    """

    frequencies: Tensor
    scales: Tensor
    offset_scale: Tensor
    movable: Tensor

    def __init__(self, flow: Flow, weights: Tensor, frequencies: Tensor, movable: Tensor) -> None:
        copies, n, _ = weights.shape
        super().__init__(n)
        self.flow = flow
        self.weights = nn.Parameter(weights.clone())
        self.offsets = nn.Parameter(weights.new_zeros(copies, len(movable), n))
        self.outliers = nn.Parameter(weights.new_zeros(copies, 1, 1))
        self.offset_prior = Scale("offset_scale", OFFSET_SCALES)
        self.register_buffer("frequencies", frequencies.clone())
        self.register_buffer("movable", movable.clone())
        self.register_buffer("scales", weights.new_ones(n, len(frequencies)))
        self.register_buffer("offset_scale", weights.new_zeros(()))

    @property
    def shifts(self) -> Tensor:
        """The offsets, in the codes' units."""
        return self.offset_scale * self.offsets * self.movable[:, None]

    @torch.no_grad()
    def set(self, scale: float, shifts: Tensor, outliers: Tensor) -> None:
        self.outliers.copy_(outliers[:, None])
        self.offset_scale.fill_(scale)
        self.offsets.copy_(shifts / scale if scale else torch.zeros_like(shifts))

    def prior(self, graph: Tensor) -> None:
        copy, zero = self._copy(graph), self.offset_scale.new_zeros(())
        pyro.factor("flow", -self.flow.penalty()[copy])
        pyro.sample(
            "residual",
            dist.Normal(zero, self.scales).to_event(),
            obs=self.weights[..., self.n_columns + 1 :][copy],
        )
        self.offset_prior(self.offset_scale)
        pyro.sample(
            "offsets", dist.Normal(zero, 1).expand(self.offsets.shape[1:]).to_event(), obs=self.offsets[copy]
        )
        pyro.sample("outliers", dist.Normal(zero, 1), obs=self.outliers[copy, 0, 0])

    def contaminated(self, log_density: Tensor, x: Tensor, graph: Tensor) -> Tensor:
        return torch.logaddexp(*with_outliers(log_density, x, self.outliers[self._copy(graph), 0, 0]))

    def unmix(self, x: Tensor, graph: Tensor, environment: Environment = None) -> tuple[Tensor, Tensor]:
        index = self._copy(graph)
        shape, y, copy = by_copy(x - self._offset(index, environment), index)
        y, log_det = self.flow(y, copy)
        layers = (Residual(self.weights[copy], self.frequencies, part) for part in self._split(y.mT))
        z, own = (
            torch.cat(parts, 1) for parts in zip(*((r.latents, r.log_det()) for r in layers), strict=True)
        )
        return z.reshape(shape), (log_det + own).reshape(shape[:-1])

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        index = self._copy(graph)
        shape, values, copy = by_copy(z, index)
        y = torch.cat(
            [invert(self.weights[copy], self.frequencies, part) for part in self._split(values.mT)], 1
        ).mT
        return self.flow.inverse(y, copy).mT.reshape(shape) + self._offset(index, environment)

    def _copy(self, graph: Tensor) -> Tensor:
        """A single copy runs once, however many graphs there are."""
        return graph if len(self.weights) > 1 else graph.new_zeros(())

    def _offset(self, copy: Tensor, environment: Environment) -> Tensor | float:
        if environment is None:
            return 0.0
        return self.shifts[copy, environment]

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(max(1, VALUES_AT_ONCE // self.weights[..., 0, :].numel() // len(rows)), 1)
