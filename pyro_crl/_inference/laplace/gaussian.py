"""Integrating parameters with normal priors out of a quadratic log-likelihood.

With S the diagonal of their prior scales and A = I + S F S,

    ∫ exp(h·θ − ½ θ·F θ) N(θ; 0, S²) dθ = exp(½ (S h)ᵀ A⁻¹ (S h)) / √det A

A scale of 0 holds a parameter at 0. Each environment's own parameters go first, so the cost is linear in their number.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

BLOCK = 384  # a budget: columns of a symmetric product that are formed at once


def add_gram(total: Tensor, rows: Tensor, factor: float = 1.0) -> None:
    """Add factor · rowsᵀ rows to the lower triangle. Torch has no product that saves the other half of the work."""
    for start in range(0, len(total), BLOCK):
        own = slice(start, start + BLOCK)
        total[own, : own.stop].addmm_(rows[:, own].T, rows[:, : own.stop], alpha=factor)


def mirrored(lower: Tensor) -> Tensor:
    """Fill in the upper triangle, in place."""
    for start in range(0, len(lower), BLOCK):
        own = slice(start, start + BLOCK)
        lower[:start, own] = lower[own, :start].T
    return lower


@dataclass(frozen=True)
class Quadratic:
    """constant + slope·w − ½ w·precision·w. Any leading dimensions are a batch."""

    constant: Tensor
    slope: Tensor
    precision: Tensor

    def __getitem__(self, which: Tensor | int) -> "Quadratic":
        return Quadratic(self.constant[which], self.slope[which], self.precision[which])

    def without_first(self, scales: Tensor) -> tuple["Quadratic", "Block"]:
        """Integrate out as many as have a scale. Returns the rest's likelihood, and the posterior of those."""
        k, slope, precision = len(scales), self.slope, self.precision
        first = Block.of(slope[:k], precision[:k, :k], scales, precision[:k, k:])
        return first.leaving(Quadratic(self.constant, slope[k:], precision[k:, k:])), first

    @classmethod
    def stack(cls, parts: list[Self]) -> Self:
        return cls(*(torch.stack([getattr(part, name) for part in parts]) for name in cls.__annotations__))


@dataclass(frozen=True)
class Block:
    """The posterior of some parameters, given the values v of the rest: S L⁻ᵀ (slope − coupling v + N(0, I))."""

    scales: Tensor
    factor: Tensor  # L, the Cholesky factor of A
    slope: Tensor
    coupling: Tensor

    @classmethod
    def of(cls, slope: Tensor, precision: Tensor, scales: Tensor, coupling: Tensor | None = None) -> Self:
        inner = precision * scales[..., None] * scales[..., None, :]
        inner.diagonal(dim1=-2, dim2=-1).add_(1)
        factor = torch.linalg.cholesky(inner)
        both = slope[..., None] if coupling is None else torch.cat([slope[..., None], coupling], -1)
        whitened = solve_triangular(factor, scales[..., None] * both, upper=False)
        return cls(scales, factor, whitened[..., 0], whitened[..., 1:])

    @property
    def log_integral(self) -> Tensor:
        return (self.slope.square() / 2 - self.factor.diagonal(dim1=-2, dim2=-1).log()).sum(-1)

    @property
    def root(self) -> Tensor:
        """Of their covariance, given the rest."""
        eye = torch.eye(self.factor.shape[-1]).to(self.factor)
        return self.scales[..., None] * solve_triangular(self.factor.mT, eye, upper=True)

    def joint_root(self, rest: Tensor) -> Tensor:
        """Of the covariance of these and the rest, from a root of the rest's own."""
        own = self.root
        return torch.cat([torch.cat([own, -own @ (self.coupling @ rest)], 1), pad(rest, (len(own), 0))])

    def leaving(self, rest: Quadratic) -> Quadratic:
        """The log-likelihood of the rest, with these parameters integrated out: a Schur complement."""
        coupling, precision = self.coupling.flatten(0, -2), rest.precision.clone()
        add_gram(precision, coupling, -1)
        return Quadratic(
            rest.constant + self.log_integral.sum(),
            rest.slope - self.slope.flatten() @ coupling,
            mirrored(precision),
        )

    def given(self, rest: Tensor, random: bool) -> Tensor:
        """A draw, or else the mean, for each of (draws, rest) values. The draws come first."""
        whitened = self.slope[..., None] - self.coupling @ rest.T
        whitened = whitened + torch.randn_like(whitened) if random else whitened
        return (self.scales[..., None] * solve_triangular(self.factor.mT, whitened, upper=True)).movedim(
            -1, 0
        )


@dataclass(frozen=True)
class Marginal:
    """The likelihood of the weights alone, and the posterior of all else given them.

    ``own`` has only those of an environment's L parameters that are ``free`` in some environment.
    """

    likelihood: Quadratic
    shared: Block
    own: Block
    free: Tensor

    def complete(self, weights: Tensor, random: bool) -> tuple[Tensor, Tensor]:
        """All shared parameters and each environment's own, for (draws, m) weights."""
        shared = torch.cat([self.shared.given(weights, random), weights], 1)
        own = self.own.given(shared, random)
        return shared, own.new_zeros(*own.shape[:-1], len(self.free)).masked_scatter(self.free, own)

    def variances(self, weights: Block) -> tuple[Tensor, Tensor]:
        """Of the same, given the weights' posterior."""
        shared, own = self.shared.joint_root(weights.root), self.own.root
        each = own.square().sum(-1) + (own @ self.own.coupling @ shared).square().sum(-1)
        return shared.square().sum(1), each.new_zeros(len(each), len(self.free)).masked_scatter(
            self.free, each
        )


@dataclass(frozen=True)
class Expansion:
    """A quadratic log-likelihood in G shared parameters, the weights last, and L of each environment's own."""

    value: Tensor
    shared: Tensor  # (G,), the gradient
    own: Tensor  # (E, L), likewise
    among_shared: Tensor  # (G, G), the information
    between: Tensor  # (E, L, G)
    among_own: Tensor  # (E, L, L)

    def moved(self, shared: Tensor, own: Tensor) -> "Expansion":
        """The same function, expanded around a point this far away."""
        in_shared = self.shared - self.among_shared @ shared - own.flatten() @ self.between.flatten(0, 1)
        in_own = self.own - self.between @ shared - (self.among_own @ own[..., None])[..., 0]
        rise = (self.shared + in_shared) @ shared + ((self.own + in_own) * own).sum()
        return Expansion(
            self.value + rise / 2, in_shared, in_own, self.among_shared, self.between, self.among_own
        )

    def marginal(self, shared_scales: Tensor, own_scales: Tensor) -> Marginal:
        """Integrate out each environment's own parameters, and as many of the shared ones as have a scale."""
        free = own_scales.any(0)
        own = Block.of(
            self.own[:, free], self.among_own[:, free][..., free], own_scales[:, free], self.between[:, free]
        )
        left = own.leaving(Quadratic(self.value, self.shared, self.among_shared))
        return Marginal(*left.without_first(shared_scales), own, free)
