"""The library's own terms: curves of one parent or two in a child's mean and log-scale, and the shape of its noise.

    ε = h((u − f(parents)) · exp(−g(parents)))

u is the residual of the linear mechanism, and h an increasing spline. f, g and the logarithm of h's slope are sums
of terms, each a Gaussian process with eight basis functions.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from .basis import LOW, SIZE, Role, basis_on, cosines
from .linear import WEIGHT_SCALES
from .pointwise import LOG_SCALE_LIMIT
from .terms import ON, Terms

TERM_DRIFT = (
    0.07  # the scale of the drift of a term's first function. Its rougher ones drift by as much in effect
)


@dataclass(frozen=True)
class Curves(Terms):
    """A latent whose slope in ``units`` is negative has the mirror image of its mechanism."""

    @classmethod
    def all(cls, n: int, roles: list[Role]) -> Self:
        rows = []
        for role, child in itertools.product(roles, range(n)):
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

    @property
    def drift(self) -> Tensor:
        squares = basis_on(self.units.device, self.units.dtype).squares[self.role].diagonal(dim1=1, dim2=2)
        return TERM_DRIFT * (squares[:, :1] / squares).sqrt()

    def start(self) -> tuple[Self, Tensor]:
        return self[:0], self.units.new_zeros(0, SIZE)

    def effects(self, coefficients: Tensor) -> Tensor:
        squares = basis_on(coefficients.device, coefficients.dtype).squares[self.role]
        return torch.einsum("...ga,gab,...gb->...g", coefficients, squares, coefficients).clamp(min=0).sqrt()

    def to_noise(
        self, residual: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        law = self._law(self._tables(latents), coefficients)
        return self._noise(residual, *law, self._shapes(coefficients, targeted), targeted)

    def from_noise(self, noise: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor) -> Tensor:
        """The residuals that have these noise terms."""
        values, shapes = (
            self._law(self._tables(latents), coefficients)[0],
            self._shapes(coefficients, targeted),
        )
        (mean, log_scale), sign = _apart(values, targeted), self._signs(noise)
        noise = (sign * noise).expand_as(noise + mean)
        if shapes is not None:
            noise = basis_on(noise.device, noise.dtype).spline.inverse(noise[..., None], shapes)[..., 0]
        return sign * (mean + log_scale.exp() * noise)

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
        """As ``cosines`` gives them, with slopes in the latents."""
        centre, slope = self.units.to(latents).unbind(-2)
        raw, rise = cosines(((latents - centre) * slope).mT.contiguous())
        return raw, rise * _without_rows(slope, 1)[..., None, None]

    def _law(self, tables: tuple[Tensor, Tensor], coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The (..., 2n, rows) values of f and g, and their (..., n, 2n, rows) slopes in each latent."""
        (raw, rise), n, coefficients = tables, self.parents.shape[1], _without_rows(coefficients, 2)
        factors, (own, (a, _), place) = basis_on(raw.device, raw.dtype).factors, self._single
        dense = raw.new_zeros(*coefficients.shape[:-2], n * 2 * n, SIZE + 2)
        each = torch.einsum("...gb,gbf->...gf", coefficients[..., own, :], factors[self.role[own], 0])
        dense = dense.index_add(-2, a * 2 * n + place, each).unflatten(-2, (n, 2 * n))
        values, slopes = (dense @ raw).sum(-3), dense @ rise

        own, (a, b), place = self._joint
        if not len(own):
            return values, slopes
        left, right = factors[self.role[own], ..., :LOW].unbind(1)
        forms = torch.einsum(
            "...gb,gbxy->...gxy", coefficients[..., own, :], left[..., None] * right[..., None, :]
        )
        first, in_first, second, in_second = (
            x[..., :LOW, :].index_select(-3, i) for i in (a, b) for x in tables
        )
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
        by_child = torch.eye(self.parents.shape[1], device=self.child.device)[:, self.child].to(coefficients)
        shapes = by_child @ (coefficients * self._shaping(targeted)[..., None])
        return (shapes @ basis_on(shapes.device, shapes.dtype).shape)[..., None]

    def _noise(
        self, residual: Tensor, values: Tensor, slopes: Tensor, shapes: Tensor | None, targeted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (mean, log_scale), sign = _apart(values, targeted), self._signs(residual)
        rest, (in_mean, in_scale) = sign * residual - mean, slopes.transpose(-1, -3).chunk(2, -2)
        noise, log_slope = rest * (-log_scale).exp(), -log_scale
        if shapes is not None:
            normal, own = basis_on(noise.device, noise.dtype).spline(noise[..., None], shapes)
            noise, log_slope = normal[..., 0], log_slope + own[..., 0]
        rest = rest * (log_scale.abs() < LOG_SCALE_LIMIT)
        return (
            sign * noise,
            log_slope,
            torch.addcmul(in_mean, rest[..., None], in_scale) * (-sign * ~targeted)[..., None],
        )


def _apart(values: Tensor, targeted: Tensor) -> tuple[Tensor, Tensor]:
    """f and g as (..., rows, n), which are 0 for a target."""
    mean, log_scale = (x * ~targeted for x in values.mT.chunk(2, -1))
    return mean, log_scale.clamp(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)


def _without_rows(parameter: Tensor, event_dim: int) -> Tensor:
    """A batched parameter has a dimension of size 1 for the rows."""
    return parameter.squeeze(-event_dim - 1) if parameter.dim() > event_dim else parameter
