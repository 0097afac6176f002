"""The library's own terms: curves of one parent or two in a child's mean and log-scale, and the shape of its noise.

    ε = h((u − f(parents)) · exp(−g(parents)))

u is the residual of the linear mechanism, and h an increasing spline. f, g and the logarithm of h's slope are sums
of terms, each a Gaussian process with eight basis functions. Those are cos(π k σ(x)), for the logistic function σ of a
standardised value x, so they level off where rows are few. Each is centred, and in f it is also uncorrelated with x.
So an edge's weight remains its average slope, and a curve can't stand in for it.

Saved fits hold coefficients of these functions: a change to them is a change of the file format.
"""

import itertools
import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import Self

import torch
from torch import Tensor

from .linear import WEIGHT_SCALES
from .noise_shapes import BINS, BOUND, SplineNoise
from .terms import ON, Terms

SIZE = 8
ROUGHNESS = 1.25  # the prior scale of cosine k falls as this power of k
LOG_AMPLITUDE = 0.5  # of g and of h's log-slope, relative to that of f; at 1, typical scales would vary e²-fold
LOG_SCALE_LIMIT = 8.0
# The two factors of each function of two parents: the number of a cosine, or 0 for x itself.
MEAN_PAIRS = ((0, 0), (1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (3, 1), (3, 3))
SCALE_PAIRS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (3, 1), (2, 3), (3, 2))


class Role(IntEnum):
    MEAN = 0
    SCALE = 1
    JOINT_MEAN = 2
    JOINT_SCALE = 3
    SHAPE = 4
    TARGET_SHAPE = 5  # added to the usual shape, in any intervention on the child


@dataclass(frozen=True)
class Curves(Terms):
    """A latent whose slope in ``units`` is negative has the mirror image of its mechanism."""

    @classmethod
    def all(cls, n: int, shapes: bool) -> Self:
        rows = []
        for role, child in itertools.product(list(Role)[: None if shapes else Role.SHAPE], range(n)):
            others = [i for i in range(n) if i != child]
            for chosen in itertools.combinations(others, 0 if role >= Role.SHAPE else 1 + role // 2):
                rows.append([role, child, *(i in chosen for i in range(n))])
        table = torch.tensor(rows, dtype=torch.long).view(-1, n + 2)
        return cls(table[:, 0], table[:, 1], table[:, 2:].bool(), torch.arange(2.0)[:, None].repeat(1, n))

    @property
    def size(self) -> int:
        return SIZE

    @property
    def shares(self) -> Tensor:
        shares = [1 - ON, *(ON * share for share in WEIGHT_SCALES.values())]
        return self.units.new_tensor(shares).expand(len(self), -1)

    def start(self) -> tuple[Self, Tensor]:
        return self[:0], self.units.new_zeros(0, SIZE)

    def effects(self, coefficients: Tensor) -> Tensor:
        squares = _basis(coefficients.device, coefficients.dtype).squares[self.role]
        return torch.einsum("...ga,gab,...gb->...g", coefficients, squares, coefficients).clamp(min=0).sqrt()

    def to_noise(
        self, residual: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (mean, log_scale), (in_mean, in_scale) = self._law(latents, coefficients, targeted)
        rest = residual - mean
        noise, log_slope = rest * (-log_scale).exp(), -log_scale
        if self._has_shapes:
            spline, shape, sign = self._shape(noise, coefficients, targeted)
            normal, own = spline((sign * noise)[..., None], shape)
            noise, log_slope = sign * normal[..., 0], log_slope + own[..., 0]
        return noise, log_slope, -in_mean - rest[..., None] * in_scale

    def from_noise(self, noise: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor) -> Tensor:
        """The residuals that have these noise terms."""
        mean, log_scale = self._law(latents, coefficients, targeted)[0]
        if self._has_shapes:
            noise = noise.expand_as(noise + mean)
            spline, shape, sign = self._shape(noise, coefficients, targeted)
            noise = sign * spline.inverse((sign * noise)[..., None], shape)[..., 0]
        return mean + log_scale.exp() * noise

    @cached_property
    def _has_shapes(self) -> bool:
        return bool((self.role >= Role.SHAPE).any())

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of the terms with parents: their own, their role, their (2, ·) parents, and their place among (f, g)."""
        own, n = (self.role < Role.SHAPE).nonzero()[:, 0], self.parents.shape[1]
        parents, role = self.parents[own].int(), self.role[own]
        both = torch.stack([parents.argmax(1), n - 1 - parents.flip(1).argmax(1)])
        return own, role, both, role % 2 * n + self.child[own]

    def _law(
        self, latents: Tensor, coefficients: Tensor, targeted: Tensor
    ) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, ...]]:
        """f and g, and their (..., n, n) slopes in the latents."""
        (own, role, parents, place), n = self._places, latents.shape[-1]
        centre, slope = self.units.to(latents).unbind(-2)
        factors = _basis(latents.device, latents.dtype).factors[role]
        # Rows come last here, so that each product is of one term's small matrices with all rows.
        raw, rise = _raw((latents - centre) * slope)
        table = torch.stack([raw, rise * slope[..., None]]).movedim((-2, -1), (0, 1))
        (first, in_first), (second, in_second) = (
            (factors[:, k] @ table.flatten(2)[parents[k]]).unflatten(2, table.shape[2:]).movedim((0, 1), (-2, -1))
            for k in range(2)
        )
        coefficients = coefficients[..., own, :] * ~targeted[..., self.child[own], None]
        left, right = coefficients * first, coefficients * second
        parts = [(a * b).sum(-1) for a, b in ((left, second), (right, in_first), (left, in_second))]
        values = parts[0].new_zeros(*parts[0].shape[:-1], 2 * n).index_add(-1, place, parts[0])
        slopes = values.new_zeros(*values.shape[:-1], 2 * n * n)
        slopes = slopes.index_add(-1, (place * n + parents).flatten(), torch.cat(parts[1:], -1))
        (mean, log_scale), (in_mean, in_scale) = values.chunk(2, -1), slopes.unflatten(-1, (2, n, n)).unbind(-3)
        sign, inside = slope.sign(), log_scale.abs() < LOG_SCALE_LIMIT
        return (sign * mean, log_scale.clamp(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)), (
            sign[..., None] * in_mean,
            inside[..., None] * in_scale,
        )

    def _shape(self, like: Tensor, coefficients: Tensor, targeted: Tensor) -> tuple[SplineNoise, Tensor, Tensor]:
        """The spline, its (..., n, knots, 1) parameters, and each latent's sign."""
        basis, n = _basis(like.device, like.dtype), like.shape[-1]
        acts = (self.role == Role.SHAPE) | ((self.role == Role.TARGET_SHAPE) & targeted[..., self.child])
        by_child = (self.child == torch.arange(n, device=like.device)[:, None]).to(like)
        shape = by_child @ (coefficients * acts[..., None]) @ basis.shape
        return basis.spline, shape.expand(*like.shape, -1)[..., None], self.units[..., 1, :].to(like).sign()


def _raw(x: Tensor) -> tuple[Tensor, Tensor]:
    """(x, the cosines, 1) and their slopes, along a new last dimension."""
    x = x[..., None]
    share, frequencies, one = x.sigmoid(), math.pi * torch.arange(1, SIZE + 1).to(x), torch.ones_like(x)
    angles = share * frequencies
    slopes = angles.sin() * frequencies * (share * (share - 1))
    return torch.cat([x, angles.cos(), one], -1), torch.cat([one, slopes, 0 * one], -1)


@dataclass(frozen=True)
class _Basis:
    """The basis functions, scaled so that standard normal coefficients give a term a mean square of 1, or of less."""

    factors: Tensor  # (4, 2, SIZE, SIZE + 2): for each role with parents, the two factors in terms of ``_raw``
    shape: Tensor  # (SIZE, knots)
    squares: Tensor  # (6, SIZE, SIZE): the functions' mean products
    spline: SplineNoise


@cache
@torch.inference_mode(False)
def _basis(device: torch.device, dtype: torch.dtype) -> _Basis:
    """Means are over a standard normal x."""
    x = torch.linspace(-6, 6, 241, dtype=torch.float64, device="cpu")
    raw = _raw(x)[0]
    products = raw.T @ (raw * (-x.square() / 2).softmax(0)[:, None])

    def unit(without: list[int]) -> Tensor:
        """x and the cosines, less their regressions on these, with a mean square of 1."""
        rows = torch.eye(SIZE + 1, SIZE + 2).to(x)
        rows[1:, without] -= products[1:-1, without]
        return rows / (rows @ products * rows).sum(1, keepdim=True).sqrt()

    decay = torch.arange(SIZE + 1).to(x).clamp(min=1)[:, None] ** -ROUGHNESS
    curved, centred, one = decay * unit([0, -1]), decay * unit([-1]), torch.eye(SIZE + 2).to(x)[[-1] * SIZE]
    joint = [centred[x.new_tensor(pairs).long().T] for pairs in (MEAN_PAIRS, SCALE_PAIRS)]
    factors = torch.stack([torch.stack([curved[1:], one]), torch.stack([centred[1:], one]), *joint])
    squares = (factors @ products @ factors.mT).prod(1)
    gains = x.new_tensor([1, LOG_AMPLITUDE] * 2) / squares.diagonal(dim1=1, dim2=2).sum(1).sqrt()
    factors[:, 0] *= gains[:, None, None]
    squares = (squares * gains[:, None, None] ** 2)[[0, 1, 2, 3, 1, 1]]

    spline = SplineNoise().to(x)
    knots = _raw(torch.linspace(-BOUND, BOUND, BINS + 1).to(x))[0]
    shape = factors[Role.SCALE, 0] @ knots.T / spline.smoother.sum(1)
    return _Basis(*(each.to(device, dtype) for each in (factors, shape, squares)), spline.to(device, dtype))
