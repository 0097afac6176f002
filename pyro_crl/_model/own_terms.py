"""A user's :class:`Mechanism` as terms, so that its edges are weighed as any others are.

Its weights are grouped by the parents that they act through. That is found by trial: a weight that has no effect
once a parent is 0 needs that parent. One that needs no particular parent, but some, forms a term of that kind.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from .custom import normal_scores
from .mechanisms import Mechanism
from .terms import TERM_SCALES, Terms

TRIALS = 64  # rows of random parents and weights
START = 0.1  # the scale of the weights' first values
ON = 0.5  # the prior probability that the weights of a parent are not all 0


@dataclass(frozen=True)
class OwnTerms(Terms):
    """A ``role`` is a row of ``places``, which holds positions among one latent's weights, and of ``needed``."""

    lasting = True  # at 0, a product of weights has no slope to bring it back

    mechanism: Mechanism
    places: Tensor  # (roles, B), filled up with a position past the end
    needed: Tensor  # (roles,): how many parents

    @classmethod
    def all(cls, kind: type[Mechanism], n: int) -> Self:
        mechanism, eye = kind(), torch.eye(n, dtype=torch.bool)
        acts = _acting_weights(mechanism, torch.cat([~eye, eye.new_zeros(1, n)]))
        needs, free = ~acts[:n].T, acts[n]
        patterns, roles = torch.cat([needs, free[:, None]], 1).unique(dim=0, return_inverse=True)
        members = [(roles == role).nonzero()[:, 0] for role in range(len(patterns))]
        places = torch.full((len(members), max(map(len, members), default=1)), len(free))
        for row, own in zip(places, members, strict=True):
            row[: len(own)] = own
        any_parent = ~patterns.any(1)
        needed = patterns[:, :n].sum(1) + any_parent
        role, child = torch.arange(len(patterns)).repeat(n), torch.arange(n).repeat_interleave(len(patterns))
        parents = (patterns[:, :n] | any_parent[:, None])[role]
        return cls(role, child, parents, torch.arange(2.0)[:, None].repeat(1, n), mechanism, places, needed)

    @property
    def size(self) -> int:
        return self.places.shape[1]

    @property
    def least(self) -> Tensor:
        return self.needed.to(self.role)[self.role]

    @property
    def shares(self) -> Tensor:
        off = ((1 - ON) * (self.least > 0)).to(self.units)[:, None]
        scales = self.units.new_tensor(TERM_SCALES)
        return off * (scales == scales[0]) + (1 - off) * (scales == 1)

    def start(self) -> tuple[Self, Tensor]:
        return self, START * torch.randn(len(self), self.size).to(self.units)

    def effects(self, coefficients: Tensor) -> Tensor:
        """The formula is unknown, so the size of the weights stands for that of their effect."""
        return (coefficients * (self.places.to(self.role)[self.role] < self._count)).norm(dim=-1)

    def weights(self, coefficients: Tensor) -> dict[str, Tensor]:
        """Each of the class's weights, as (..., n, *shape)."""
        n, width = self.parents.shape[1], self._count + 1
        places = (self.child[:, None] * width + self.places.to(self.role)[self.role]).flatten()
        flat = coefficients.new_zeros(*coefficients.shape[:-2], n * width).index_add(-1, places, coefficients.flatten(-2))
        return _named(self.mechanism, flat.unflatten(-1, (n, width))[..., :-1], n)

    def to_noise(
        self, residual: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        centre, slope = self.units.to(latents).unbind(-2)
        reads, tracked = self.edges.any(0).T & ~targeted[..., None], torch.is_grad_enabled()
        with torch.enable_grad():
            probe = torch.zeros_like(residual[..., None] * reads).requires_grad_()
            parents = ((latents - centre)[..., None, :] + probe) * (slope[..., None, :] * reads)
            law = self.mechanism.law(parents, **self.weights(coefficients))
            noise, log_slope = normal_scores(law, residual)
            total = noise.sum() + 0 * probe.sum()  # a law need not read its parents
            (slopes,) = torch.autograd.grad(total, probe, create_graph=tracked)
        found = noise, log_slope, slopes * (-log_slope.clamp(min=-30)).exp()[..., None]
        return found if tracked else (noise.detach(), log_slope.detach(), found[2].detach())

    @property
    def _count(self) -> int:
        return _count(self.mechanism, self.parents.shape[1])


def _count(mechanism: Mechanism, n: int) -> int:
    return sum(math.prod(shape) for shape in mechanism.shapes(n).values())


def _named(mechanism: Mechanism, flat: Tensor, n: int) -> dict[str, Tensor]:
    shapes = mechanism.shapes(n)
    parts = flat.split([math.prod(shape) for shape in shapes.values()], -1) if shapes else ()
    return {name: part.reshape(*flat.shape[:-1], *shapes[name]) for name, part in zip(shapes, parts, strict=True)}


@torch.enable_grad()
def _acting_weights(mechanism: Mechanism, masks: Tensor) -> Tensor:
    """(M, weights) booleans: which have an effect, given only the parents in each of (M, n) masks."""
    n = masks.shape[1]
    flat = (torch.randn(TRIALS, len(masks), _count(mechanism, n)) / 2).requires_grad_()
    law: Distribution = mechanism.law(torch.randn(TRIALS, 1, n) * masks, **_named(mechanism, flat, n))
    total = law.log_prob(torch.randn(TRIALS, len(masks))).sum() + 0 * flat.sum()
    return (torch.autograd.grad(total, flat)[0].nan_to_num(0) != 0).any(0)
