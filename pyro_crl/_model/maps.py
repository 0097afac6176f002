"""The invertible maps that a flow is made of, once their constants are known.

Values are (C, n, rows), for C copies of a map. Rows come last so that each operation runs over long contiguous
vectors even at n = 2. A call returns the new values and the log-determinant, which broadcasts to (C, rows).
"""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

BINS = 64  # of a spline; a budget, which resolves an eighth of a standard deviation
BOUND = 4.0  # standard deviations, beyond which a spline is straight, as rows there are too few


def affine(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply (C, m, n + 1) matrices, whose last column is the offset, to (C, n, rows) values."""
    linear, offset = parts(matrix)
    return torch.baddbmm(offset, linear, x)


def parts(matrix: Tensor) -> tuple[Tensor, ...]:
    """The linear part and the offset."""
    return matrix.split_with_sizes([matrix.shape[-1] - 1, 1], -1)


class Map(Protocol):
    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]: ...

    def inverse(self, y: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class AffineMap:
    linear: Tensor
    offset: Tensor
    log_det: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        linear, offset = parts(matrix)
        return cls(linear, offset, torch.linalg.slogdet(linear)[1][..., None])

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.baddbmm(self.offset, self.linear, x), self.log_det

    def inverse(self, y: Tensor) -> Tensor:
        return torch.linalg.solve(self.linear, y - self.offset)


@dataclass(frozen=True)
class SplineMap:
    """An increasing quadratic spline of each coordinate, with linear tails.

    It has a position, a value and a slope at each knot, and a curvature in each bin.
    """

    knots: Tensor
    values: Tensor
    slopes: Tensor
    curvatures: Tensor

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        inside, k = self._locate(x)
        t = inside - self.knots.gather(-1, k)
        left = self.slopes.gather(-1, k)
        slope = torch.addcmul(left, self.curvatures.gather(-1, k), t)
        y = torch.addcmul(self.values.gather(-1, k), left + slope, t, value=0.5)
        return torch.addcmul(y, slope, x - inside), slope.log().sum(1)

    def inverse(self, y: Tensor) -> Tensor:
        inside, k = _search(self.values, y)
        rise = inside - self.values.gather(-1, k)
        left = self.slopes.gather(-1, k)
        slope = (left**2 + 2 * self.curvatures.gather(-1, k) * rise).sqrt()
        return self.knots.gather(-1, k) + 2 * rise / (left + slope) + (y - inside) / slope

    def _locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The values clamped to the knots' range, and their bins."""
        return _search(self.knots, x)


class EvenSplineMap(SplineMap):
    """Its knots run evenly from −BOUND to BOUND, so a bin needs no search."""

    def _locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        inside = x.clamp(-BOUND, BOUND)
        return inside, (inside.detach() + BOUND).mul_(BINS / (2 * BOUND)).long().clamp_(0, BINS - 1)


def _search(edges: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    inside = x.clamp(edges[..., :1], edges[..., -1:])
    bins = torch.searchsorted(edges.contiguous(), inside.detach().contiguous())
    return inside, bins.sub_(1).clamp_(0, BINS - 1)


@dataclass(frozen=True)
class CouplingMap:
    """Shifts and scales each coordinate by a network of the coordinates before it."""

    hidden: Tensor
    hidden_offset: Tensor
    output: Tensor
    output_offset: Tensor

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = self._shift_and_log_scale(x)
        return torch.addcmul(shift, x, log_scale.exp()), log_scale.sum(1)

    def inverse(self, y: Tensor) -> Tensor:
        x = y
        for _ in range(y.shape[1]):  # each pass settles one more coordinate
            shift, log_scale = self._shift_and_log_scale(x)
            x = (y - shift) / log_scale.exp()
        return x

    def _shift_and_log_scale(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.baddbmm(self.hidden_offset, self.hidden, x).sigmoid_()  # tanh is far slower
        shift, raw = torch.baddbmm(self.output_offset, self.output, features).chunk(2, 1)
        return shift, 4 * raw.sigmoid() - 2
