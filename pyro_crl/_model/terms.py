"""What a mechanism may have beyond a straight line and a normal noise term, as terms that are each on or off.

A term is a block of coefficients in one child's mechanism, which acts only if the child has certain parents.
With all coefficients at 0 the mechanisms are linear. The coefficients of a term are N(0, s²), with one s for all.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from .linear import WEIGHT_SCALES
from .scale_mixtures import OFF

TERM_SCALES = (OFF, *WEIGHT_SCALES)
ON = 0.15  # the prior probability that a term is on. An edge has two, so 72% of edges are straight


@dataclass(frozen=True)
class Terms(ABC):
    """G terms of B coefficients each.

    Attributes:
        role: (G,), what each does to its child. The subclass gives the numbers their meaning.
        child: (G,).
        parents: (G, n) booleans, those that it acts through.
        units: (..., 2, n). A term reads (latent − units[0]) · units[1], which is roughly standardised.
    """

    lasting: ClassVar[bool] = False  # whether the search for the mode keeps improbable ones

    role: Tensor
    child: Tensor
    parents: Tensor
    units: Tensor

    def __len__(self) -> int:
        return len(self.child)

    def __getitem__(self, which: Tensor | slice) -> Self:
        return replace(self, role=self.role[which], child=self.child[which], parents=self.parents[which])

    @property
    @abstractmethod
    def size(self) -> int:
        """B."""

    @property
    def least(self) -> Tensor:
        """(G,): how many of its ``parents`` each term needs."""
        return self.parents.sum(1)

    @property
    @abstractmethod
    def shares(self) -> Tensor:
        """(G, 4): the prior probabilities of ``TERM_SCALES``."""

    @property
    @abstractmethod
    def drift(self) -> Tensor:
        """(G, B): the scale of each coefficient's drift."""

    @abstractmethod
    def to_noise(
        self, residual: Tensor, latents: Tensor, coefficients: Tensor, targeted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From the (..., n) residuals u of the linear mechanisms to the noise terms ε, given (..., G, B) coefficients.

        Also returns log ∂ε_j/∂u_j, and the (..., n, n) ratio of ∂ε_j/∂z_i at a fixed u_j to ∂ε_j/∂u_j.
        """

    @abstractmethod
    def effects(self, coefficients: Tensor) -> Tensor:
        """(..., G): how far each term moves its child, as a root mean square in units of the noise term."""

    @abstractmethod
    def start(self) -> tuple[Self, Tensor]:
        """Those that a fit starts with, and their first coefficients."""

    def to(self, like: Tensor) -> Self:
        """On the device of ``like``, with units of its dtype."""
        role, child, parents = (x.to(like.device) for x in (self.role, self.child, self.parents))
        return replace(self, role=role, child=child, parents=parents, units=self.units.to(like))

    @property
    def edges(self) -> Tensor:
        """(G, n, n) booleans: the edges that each term acts through, with a row for each cause."""
        n = self.parents.shape[1]
        return self.parents[:, :, None] & (
            self.child[:, None, None] == torch.arange(n, device=self.role.device)
        )

    def largest(self, values: Tensor) -> Tensor:
        """(G,): of (n,) values that are not negative, the largest among each term's child and parents."""
        return (values * self.parents).amax(1).maximum(values[self.child])

    def by_edge(self, coefficients: Tensor) -> Tensor:
        """(..., n, n): the root of the sum of squared effects of the terms that act through each edge."""
        return torch.tensordot(self.effects(coefficients).square(), self.edges.to(coefficients), 1).sqrt()

    def acting(self, graphs: Tensor) -> Tensor:
        """(..., G) booleans, for (..., n, n) graphs."""
        return (graphs.mT[..., self.child, :] & self.parents).sum(-1) >= self.least

    def within(self, graph: Tensor) -> Self:
        """Those that act in one graph, which may have cycles."""
        own = self[self.acting(graph)]
        return replace(own, parents=own.parents & graph.T[own.child])

    def renamed(self, order: Tensor) -> Self:
        """The same terms, with latent ``order[i]`` called i."""
        return replace(
            self,
            child=order.argsort()[self.child],
            parents=self.parents[:, order],
            units=self.units[..., order],
        )

    def under(self, graph: Tensor) -> Self:
        """Those of a model that is given this DAG."""
        return self.within(graph)

    def same(self, other: "Terms") -> Tensor:
        """(G, G′) booleans: which of these is, or is a part of, which of the others."""
        equal = (self.role[:, None] == other.role) & (self.child[:, None] == other.child)
        return equal & (self.parents[:, None] <= other.parents).all(-1)

    def taking(self, other: "Terms", coefficients: Tensor) -> Tensor:
        """Other terms' coefficients in the places of these, and 0 in the rest."""
        return self.same(other).to(coefficients) @ coefficients
