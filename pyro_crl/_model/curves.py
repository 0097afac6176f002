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
LOW = 5  # of the functions that ``_raw`` gives, those that these factors take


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
        law = self._law(self._tables(latents), coefficients)
        return self._noise(residual, *law, self._shapes(coefficients, targeted), targeted)

    def from_noise(self, noise: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor) -> Tensor:
        """The residuals that have these noise terms."""
        values, shapes = self._law(self._tables(latents), coefficients)[0], self._shapes(coefficients, targeted)
        (mean, log_scale), sign = _apart(values, targeted), self._signs(noise)
        noise = (sign * noise).expand_as(noise + mean)
        if shapes is not None:
            noise = _basis(noise.device, noise.dtype).spline.inverse(noise[..., None], shapes)[..., 0]
        return sign * (mean + log_scale.exp() * noise)

    def scores(
        self, residual: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor, gradients: list[Tensor]
    ) -> Tensor:
        """The terms are linear in their coefficients, so their basis functions need no pass back."""
        basis, (raw, rise) = _basis(latents.device, latents.dtype), (tables := self._tables(latents))
        inputs, shapes = list(self._law(tables, coefficients)), self._shapes(coefficients, targeted)
        inputs += [] if shapes is None else [shapes.expand(len(latents), -1, -1, -1)]
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in inputs]
            outputs = self._noise(residual, inputs[0], inputs[1], None if shapes is None else inputs[2], targeted)
            in_values, in_slopes, *in_shapes = torch.autograd.grad(outputs, inputs, gradients)
        result = latents.new_zeros(len(self), SIZE, len(latents))
        for own, (a, b), place in self._single, self._joint:
            left, right = basis.factors[self.role[own]].unbind(1)
            value, first = in_values[place, None], in_slopes[a, place, None]
            scores = left @ torch.addcmul(value * raw[a], first, rise[a])
            if own is self._joint[0]:
                scores = scores * (right @ raw[b]) + (left @ raw[a]) * (right @ (in_slopes[b, place, None] * rise[b]))
            result[own] = scores
        if in_shapes:
            own = self.role >= Role.SHAPE
            by_child = basis.shape @ in_shapes[0][..., 0].permute(1, 2, 0)
            result[own] = by_child[self.child[own]] * self._shaping(targeted)[own, None, None]
        return result.permute(2, 0, 1)

    @cached_property
    def _single(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._places(self.role < Role.JOINT_MEAN)

    @cached_property
    def _joint(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._places((self.role >= Role.JOINT_MEAN) & (self.role < Role.SHAPE))

    def _places(self, which: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of some terms: their own, their (2, ·) first and last parents, and their place among the n f and n g."""
        own, n = which.nonzero()[:, 0], self.parents.shape[1]
        parents = self.parents[own].int()
        both = torch.stack([parents.argmax(1), n - 1 - parents.flip(1).argmax(1)])
        return own, both, self.role[own] % 2 * n + self.child[own]

    def _signs(self, like: Tensor) -> Tensor:
        return self.units[..., 1, :].to(like).sign()

    def _tables(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """As ``_raw`` gives them, with slopes in the latents."""
        centre, slope = self.units.to(latents).unbind(-2)
        raw, rise = _raw(((latents - centre) * slope).mT.contiguous())
        return raw, rise * _without_rows(slope, 1)[..., None, None]

    def _law(self, tables: tuple[Tensor, Tensor], coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The (..., 2n, rows) values of f and g, and their (..., n, 2n, rows) slopes in each latent."""
        (raw, rise), n, coefficients = tables, self.parents.shape[1], _without_rows(coefficients, 2)
        factors, (own, (a, _), place) = _basis(raw.device, raw.dtype).factors, self._single
        dense = raw.new_zeros(*coefficients.shape[:-2], n * 2 * n, SIZE + 2)
        each = (coefficients[..., own, :, None] * factors[self.role[own], 0]).sum(-2)
        dense = dense.index_add(-2, a * 2 * n + place, each).unflatten(-2, (n, 2 * n))
        values, slopes = (dense @ raw).sum(-3), dense @ rise

        own, (a, b), place = self._joint
        if not len(own):
            return values, slopes
        left, right = factors[self.role[own], ..., :LOW].unbind(1)
        forms = left.mT @ (coefficients[..., own, :, None] * right)
        first, in_first, second, in_second = (x[..., :LOW, :].index_select(-3, i) for i in (a, b) for x in tables)
        by_second = forms @ second
        both = torch.cat([(by_second * in_first).sum(-2), (forms.mT @ first * in_second).sum(-2)], -2)
        slopes = slopes.flatten(-3, -2).index_add(-2, torch.cat([a, b]) * 2 * n + place.repeat(2), both)
        return values.index_add(-2, place, (by_second * first).sum(-2)), slopes.unflatten(-2, (n, 2 * n))

    def _shaping(self, targeted: Tensor) -> Tensor:
        return (self.role == Role.SHAPE) | ((self.role == Role.TARGET_SHAPE) & targeted[..., self.child])

    def _shapes(self, coefficients: Tensor, targeted: Tensor) -> Tensor | None:
        """The (..., n, knots, 1) parameters of h; None if no term bends it."""
        if len(self._single[0]) + len(self._joint[0]) == len(self):
            return None
        by_child = torch.eye(self.parents.shape[1]).to(coefficients)[:, self.child]
        shapes = by_child @ (coefficients * self._shaping(targeted)[..., None])
        return (shapes @ _basis(shapes.device, shapes.dtype).shape)[..., None]

    def _noise(
        self, residual: Tensor, values: Tensor, slopes: Tensor, shapes: Tensor | None, targeted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (mean, log_scale), sign = _apart(values, targeted), self._signs(residual)
        rest, (in_mean, in_scale) = sign * residual - mean, slopes.transpose(-1, -3).chunk(2, -2)
        noise, log_slope = rest * (-log_scale).exp(), -log_scale
        if shapes is not None:
            normal, own = _basis(noise.device, noise.dtype).spline(noise[..., None], shapes)
            noise, log_slope = normal[..., 0], log_slope + own[..., 0]
        rest = rest * (log_scale.abs() < LOG_SCALE_LIMIT)
        return sign * noise, log_slope, torch.addcmul(in_mean, rest[..., None], in_scale) * (-sign * ~targeted)[..., None]


def _apart(values: Tensor, targeted: Tensor) -> tuple[Tensor, Tensor]:
    """f and g as (..., rows, n), which are 0 for a target."""
    mean, log_scale = (x * ~targeted for x in values.mT.chunk(2, -1))
    return mean, log_scale.clamp(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)


def _without_rows(parameter: Tensor, event_dim: int) -> Tensor:
    """A batched parameter has a dimension of size 1 for the rows."""
    return parameter.squeeze(-event_dim - 1) if parameter.dim() > event_dim else parameter


def _raw(x: Tensor) -> tuple[Tensor, Tensor]:
    """(1, x, the cosines) of (..., rows) values, and their slopes. Rows stay last, which is far faster."""
    x = x[..., None, :]
    share, frequencies, one = x.sigmoid(), math.pi * torch.arange(1, SIZE + 1).to(x)[:, None], torch.ones_like(x)
    angles = share * frequencies
    slopes = angles.sin() * (frequencies * (share * (share - 1)))
    return torch.cat([one, x, angles.cos()], -2), torch.cat([0 * one, one, slopes], -2)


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
    raw = _raw(x)[0].T
    products = raw.T @ (raw * (-x.square() / 2).softmax(0)[:, None])

    def unit(without: list[int]) -> Tensor:
        """x and the cosines, less their regressions on these, with a mean square of 1."""
        rows = torch.eye(SIZE + 2).to(x)[1:]
        rows[1:, without] -= products[2:, without]
        return rows / (rows @ products * rows).sum(1, keepdim=True).sqrt()

    decay = torch.arange(SIZE + 1).to(x).clamp(min=1)[:, None] ** -ROUGHNESS
    curved, centred, one = decay * unit([0, 1]), decay * unit([0]), torch.eye(SIZE + 2).to(x)[[0] * SIZE]
    joint = [centred[x.new_tensor(pairs).long().T] for pairs in (MEAN_PAIRS, SCALE_PAIRS)]
    factors = torch.stack([torch.stack([curved[1:], one]), torch.stack([centred[1:], one]), *joint])
    squares = (factors @ products @ factors.mT).prod(1)
    gains = x.new_tensor([1, LOG_AMPLITUDE] * 2) / squares.diagonal(dim1=1, dim2=2).sum(1).sqrt()
    factors[:, 0] *= gains[:, None, None]
    squares = (squares * gains[:, None, None] ** 2)[[0, 1, 2, 3, 1, 1]]

    spline = SplineNoise().to(x)
    knots = _raw(torch.linspace(-BOUND, BOUND, BINS + 1).to(x))[0]
    shape = factors[Role.SCALE, 0] @ knots / spline.smoother.sum(1)
    return _Basis(*(each.to(device, dtype) for each in (factors, shape, squares)), spline.to(device, dtype))
