"""A user's :class:`Mechanism` as terms, so that its edges are weighed as any others are.

Its weights are grouped by the parents that they act through. That is found by trial: a weight that has no effect
once a parent is 0 needs that parent. One that needs no particular parent, but some, forms a term of that kind.

An absent edge must have no effect. So if a parent still acts when its own weights are 0, it gets one more: a gate,
which multiplies it. Given a graph, the gates are 1.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .custom import normal_scores
from .linear import WEIGHT_DRIFT
from .mechanisms import Mechanism
from .terms import TERM_SCALES, Terms

TRIALS = 64  # a budget: rows of random parents and weights
FIRST_SCALE = 0.1  # of the weights, small so that a fit starts near a straight mechanism
ON = 0.5  # the prior probability that the weights of a parent are not all 0


@dataclass(frozen=True)
class OwnTerms(Terms):
    """A ``role`` is a row of ``places`` and of ``needed``.

    Attributes:
        places: (roles, B) positions among one latent's weights, then its n gates, then one that fills the rows up.
        needed: (roles,), how many parents.
        graph: the DAG that was given, if any.
    """

    lasting = True  # at 0, a product of weights has no slope to bring it back

    mechanism: Mechanism
    places: Tensor
    needed: Tensor
    gated: bool
    graph: Tensor | None = None

    @classmethod
    def all(cls, kind: type[Mechanism], n: int) -> Self:
        mechanism, eye = kind(), torch.eye(n, dtype=torch.bool)
        masks, count = torch.cat([~eye, eye.new_zeros(1, n)]), _count(mechanism, n)
        acts = _acting(mechanism, masks, eye.new_ones(n + 1, count))[1]
        gated = bool(_acting(mechanism, eye.new_ones(n, n), acts[:n])[0].diagonal().any())
        # The filler needs no parent, so every latent has a term, even under a law without weights.
        patterns = torch.cat(
            [torch.cat([~acts[:n].T, acts[n, :, None]], 1), torch.eye(n + 1, dtype=torch.bool)]
        )
        positions = torch.tensor([*range(count + n * gated), count + n])
        patterns, roles = patterns[positions].unique(dim=0, return_inverse=True)
        members = [positions[roles == role] for role in range(len(patterns))]
        places = torch.full((len(members), max(map(len, members))), count + n)
        for row, own in zip(places, members, strict=True):
            row[: len(own)] = own
        any_parent = ~patterns.any(1)
        role, child = torch.arange(len(patterns)).repeat(n), torch.arange(n).repeat_interleave(len(patterns))
        parents, units = (
            (patterns[:, :n] | any_parent[:, None])[role],
            torch.arange(2.0)[:, None].repeat(1, n),
        )
        return cls(role, child, parents, units, mechanism, places, patterns[:, :n].sum(1) + any_parent, gated)

    @property
    def size(self) -> int:
        return self.places.shape[1]

    @property
    def least(self) -> Tensor:
        return self.needed[self.role]

    @property
    def shares(self) -> Tensor:
        off = ((1 - ON) * (self.least > 0)).to(self.units)[:, None]
        scales = self.units.new_tensor(TERM_SCALES)
        return off * (scales == scales[0]) + (1 - off) * (scales == 1)

    @property
    def drift(self) -> Tensor:
        """That of a weight, as the formula may stand in for the straight line."""
        return self.units.new_full((len(self), self.size), WEIGHT_DRIFT)

    def to(self, like: Tensor) -> Self:
        return replace(
            super().to(like), places=self.places.to(like.device), needed=self.needed.to(like.device)
        )

    def start(self) -> tuple[Self, Tensor]:
        gates = self.places[self.role] >= _count(self.mechanism, self.parents.shape[1])
        return self, FIRST_SCALE * torch.randn(len(self), self.size).to(self.units) + gates * self._used

    def under(self, graph: Tensor) -> Self:
        return replace(self.within(graph), graph=graph)

    def effects(self, coefficients: Tensor) -> Tensor:
        """The formula is unknown, so the size of the weights stands for that of their effect."""
        return (coefficients * self._used).norm(dim=-1)

    def weights(self, coefficients: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Each of the class's weights, as (..., n, *shape); and the (..., n, n) gates."""
        n = self.parents.shape[1]
        width = _count(self.mechanism, n) + n + 1
        places = (self.child[:, None] * width + self.places[self.role]).flatten()
        flat = coefficients.new_zeros(*coefficients.shape[:-2], n * width)
        flat = flat.index_add(-1, places, coefficients.flatten(-2)).unflatten(-1, (n, width))
        return _named(self.mechanism, flat[..., : -n - 1], n), flat[..., -n - 1 : -1]

    def to_noise(
        self, residual: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (centre, slope), (weights, gates) = self.units.to(latents).unbind(-2), self.weights(coefficients)
        reads = self.graph.T if self.graph is not None else gates if self.gated else self.edges.any(0).T
        reads = reads * ~targeted[..., None] * slope[..., None, :]

        def total(probe: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            law = self.mechanism.law(((latents - centre)[..., None, :] + probe) * reads, **weights)
            noise, log_slope = normal_scores(law, residual)
            return noise.sum(), (noise, log_slope)

        slopes, (noise, log_slope) = torch.func.grad(total, has_aux=True)(
            torch.zeros_like(residual[..., None] * reads)
        )
        return noise, log_slope, slopes * (-log_slope.clamp(min=-30)).exp()[..., None]

    @property
    def _used(self) -> Tensor:
        """(G, B) booleans: the coefficients that do not just fill a row up."""
        n = self.parents.shape[1]
        return self.places[self.role] < _count(self.mechanism, n) + n


def _count(mechanism: Mechanism, n: int) -> int:
    return sum(math.prod(shape) for shape in mechanism.shapes(n).values())


def _named(mechanism: Mechanism, flat: Tensor, n: int) -> dict[str, Tensor]:
    shapes = mechanism.shapes(n)
    parts = flat.split([math.prod(shape) for shape in shapes.values()], -1) if shapes else ()
    return {
        name: part.reshape((*flat.shape[:-1], *shapes[name]))
        for name, part in zip(shapes, parts, strict=True)
    }


@torch.enable_grad()
def _acting(mechanism: Mechanism, parents: Tensor, weights: Tensor) -> list[Tensor]:
    """Which parents and which weights have an effect, if only those in each row of these masks are not 0."""
    inputs = [(torch.randn(TRIALS, *mask.shape) / 2 * mask).requires_grad_() for mask in (parents, weights)]
    law = mechanism.law(inputs[0], **_named(mechanism, inputs[1], parents.shape[1]))
    total = law.log_prob(torch.randn(TRIALS, len(parents))).sum() + 0 * sum(x.sum() for x in inputs)
    return [(slope.nan_to_num(0) != 0).any(0) for slope in torch.autograd.grad(total, inputs)]
