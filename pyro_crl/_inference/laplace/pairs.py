"""The saturated model's log-likelihood to second order, for many latents with linear mechanisms.

Every parameter but the tails and the outliers then changes an environment's noise terms by an affine map,
δε = R (ε, 1). The noise terms are independent, so a row's score in R_ij is correlated with that in R_ji alone, and
its score in R_ii with that in the shift R_in. The information in R is thus made of 2 × 2 blocks, which need few rows.

An environment's own parameters each act on one such pair of entries, and are integrated out pair by pair. Row i of R
depends on the shared ones only through row i of the map B = (I − W) Θ to the usual noise terms, or for a target
through row i of Θ. So the cost in the E environments is E n⁴, where a dense expansion's is E n⁶.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from .batch import Batch
from .gaussian import Block, Quadratic
from .parameters import Parameters
from .saturated import Saturated


@dataclass(frozen=True)
class Changes:
    """How the parameters change each environment's R at a point without drift, with (E, n) ``targets``.

    The P = n (n + 1) / 2 pairs are (R_ij, R_ji) for i > j, and (R_ii, R_in). Each has four parameters of the
    environment's own, some of them idle: the drift of both entries, and the intervention's a and b.
    """

    at: Parameters
    targets: Tensor

    @cached_property
    def entries(self) -> Tensor:
        """(P, 2): the pairs' places in a flattened R."""
        n = len(self.at.weights)
        i, j = torch.tril_indices(n, n, device=self.targets.device)
        return torch.stack([i * (n + 1) + j, torch.where(i == j, i * (n + 1) + n, j * (n + 1) + i)], 1)

    @cached_property
    def diagonal(self) -> Tensor:
        """(P,) booleans."""
        return self.entries[:, 0] % (len(self.at.weights) + 2) == 0

    @cached_property
    def inputs(self) -> Tensor:
        """(E, n + 1, n + 1): the map from (ε, 1) back to (y, 1)."""
        last = pad(torch.zeros_like(self.at.residual[:1, 1:]), (0, 1), value=1.0)
        forward = self.at.noise_maps(self.targets)[:, 0, 0] @ torch.cat([self.at.residual, last])
        return torch.cat([forward, last.expand(len(forward), -1, -1)], 1).inverse()

    @cached_property
    def gains(self) -> Tensor:
        """(E, 2, n): the factors on each row of B and of Θ."""
        return torch.stack([~self.targets, self.targets * self.at.interventions[..., 0].exp()], 1)

    @cached_property
    def design(self) -> Tensor:
        """(E, P, 2, 4): the slopes of each pair in its own parameters."""
        design = self.inputs.new_zeros(len(self.targets), len(self.entries), 2, 4)
        design[..., 0, 0], design[..., 1, 1] = 1, self.diagonal
        design[:, self.diagonal, 0, 2] = self.targets.to(design)
        design[:, self.diagonal, 1, 2] = self.targets * self.at.interventions[..., 1]
        design[:, self.diagonal, 1, 3] = -self.targets.to(design)
        return design

    @cached_property
    def places(self) -> Tensor:
        """(P, 4): of those among an environment's L flat parameters, and L for an idle one."""
        shared, own = self.at.flat()
        index = self.at.like(shared, torch.arange(own.shape[1], device=own.device))
        places = pad(index.drift.flatten()[self.entries], (0, 2))
        places[self.diagonal, 2:], places[~self.diagonal, 1:] = index.interventions, own.shape[1]
        return places

    def by_pair(self, own: Tensor) -> Tensor:
        return pad(own, (0, 1))[..., self.places]

    def as_matrices(self, pairs: Tensor) -> Tensor:
        """From (..., P, 2) values to (..., n, n + 1)."""
        return pairs.flatten(-2)[..., self.entries.flatten().argsort()].unflatten(-1, self.at.residual.shape)

    def of_shared(self, shared: Tensor) -> Tensor:
        """(..., E, P, 2), from (..., G) changes."""
        step, at = self.at.like(shared, self.at.flat()[1]), self.at
        usual = step.residual - at.weights @ step.residual - step.weights @ at.residual
        rows = torch.einsum("eki,...kia->...eia", self.gains, torch.stack([usual, step.residual], -3))
        return (rows @ self.inputs).flatten(-2)[..., self.entries]

    def in_shared(self, in_rows: Tensor) -> Tensor:
        """From (..., 2, n, n + 1) slopes in B and Θ to (..., G) slopes, which are 0 for tails and outliers."""
        (usual, own), at = in_rows.unbind(-3), self.at
        in_residual = pad((own + usual - at.weights.T @ usual).flatten(-2), (0, len(at.weights) + 1))
        return torch.cat([in_residual, (usual @ -at.residual.T).flatten(-2)], -1)

    def slope(self, pairs: Tensor) -> Tensor:
        """(G,), from the (E, P, 2) slopes in R."""
        return self.in_shared(
            torch.einsum("eki,eia->kia", self.gains, self.as_matrices(pairs) @ self.inputs.mT)
        )

    def information(self, pairs: Tensor) -> Tensor:
        """(G, G), from the (E, P, 2, 2) information in R."""
        n, inputs, gains = len(self.at.weights), self.inputs, self.gains
        same, cross = (
            self.as_matrices(x) for x in (pairs.diagonal(dim1=2, dim2=3), pairs[..., [0, 1], [1, 0]])
        )
        total = inputs.new_empty(2, n, n + 1, 2, n, n + 1)
        for i in range(n):
            left = gains[:, :, i, None, None] * inputs[:, None, :, :n] * cross[:, i, None, None, :n]
            right = gains[:, :, None] * inputs[:, None, :, i, None]
            total[:, i] = torch.einsum("ekaj,elbj->kaljb", left, right)
            within = same[:, i].diag_embed()
            within[:, i, n] = within[:, n, i] = cross[:, i, i]
            factors = gains[:, :, i]
            total[:, i, :, :, i] = torch.einsum(
                "ek,el,eab->kalb", factors, factors, inputs @ within @ inputs.mT
            )
        return self.in_shared(self.in_shared(total).movedim(-1, 0))


@dataclass(frozen=True)
class PairwiseMarginal:
    """As :class:`Marginal`, with a block of own parameters for each environment and pair."""

    likelihood: Quadratic
    shared: Block
    own: Block
    changes: Changes

    def complete(self, weights: Tensor, random: bool) -> tuple[Tensor, Tensor]:
        shared, own = torch.cat([self.shared.given(weights, random), weights], 1), self.own
        whitened = own.slope[..., None] - own.coupling @ self.changes.of_shared(shared).movedim(0, -1)
        whitened += torch.randn_like(whitened) if random else 0
        values = own.scales[..., None] * solve_triangular(own.factor.mT, whitened, upper=True)
        flat = values.new_zeros(len(values), self.changes.at.flat()[1].shape[1] + 1, len(weights))
        flat.index_add_(1, self.changes.places.flatten(), values.flatten(1, 2))
        return shared, flat[:, :-1].movedim(-1, 0)


@dataclass(frozen=True)
class PairwiseExpansion:
    """As :class:`Expansion`. The tails and the outliers are taken to be independent of all else."""

    changes: Changes
    value: Tensor
    gradient: Tensor  # (E, P, 2), in R
    information: Tensor  # (E, P, 2, 2)
    in_shapes: Tensor  # (G,), the gradient in the tails and the outliers, and 0 elsewhere
    among_shapes: Tensor  # (G,), their information

    @classmethod
    @torch.no_grad()
    def of(cls, model: Saturated, at: Parameters) -> Self:
        """Each product of two noise terms' functions has the product of their means, in its own environment."""
        changes, n, (shared, _) = Changes(at, model.targets), len(at.weights), at.flat()
        value, in_shapes = shared.new_zeros(()), shared.new_zeros(2, n + 1)
        gradient, moments = torch.zeros_like(at.drift), shared.new_zeros(len(model.targets), 6, n)
        for e, batch in model.batches(at):
            own = _sums(batch)
            value, in_shapes = value + batch.log_likelihood, in_shapes + own[2]
            gradient[e] += own[0]
            moments[e] += own[1]
        rows, pulls, squares, products, stretches, skews = moments.unbind(1)
        same = torch.cat([pulls[..., None] * (squares / rows)[:, None], pulls[..., None]], -1)
        cross = pad(products[..., None] * (products / rows)[:, None], (0, 1))
        same.diagonal(dim1=1, dim2=2).copy_(stretches)
        cross.diagonal(dim1=1, dim2=2).copy_(skews)
        information = same.flatten(1)[:, changes.entries].diag_embed()
        information[..., 0, 1] = information[..., 1, 0] = cross.flatten(1)[:, changes.entries[:, 0]]
        slope, squared = pad(in_shapes, (at.residual.numel(), n * n))
        among = squared + 3 * slope.abs()  # as in the dense expansion
        return cls(changes, value, gradient.flatten(1)[:, changes.entries], information, slope, among)

    def moved(self, shared: Tensor, own: Tensor) -> Self:
        changes = self.changes
        step = changes.of_shared(shared) + (changes.design @ changes.by_pair(own)[..., None])[..., 0]
        gradient = self.gradient - (self.information @ step[..., None])[..., 0]
        in_shapes = self.in_shapes - self.among_shapes * shared
        rise = ((self.gradient + gradient) * step).sum() + (self.in_shapes + in_shapes) @ shared
        return replace(self, value=self.value + rise / 2, gradient=gradient, in_shapes=in_shapes)

    def marginal(self, shared_scales: Tensor, own_scales: Tensor) -> PairwiseMarginal:
        changes, back = self.changes, self.changes.design.mT
        coupling, slope = back @ self.information, (back @ self.gradient[..., None])[..., 0]
        own = Block.of(slope, coupling @ changes.design, changes.by_pair(own_scales), coupling)
        slope = changes.slope(self.gradient - (own.slope[..., None, :] @ own.coupling)[..., 0, :])
        precision = changes.information(self.information - own.coupling.mT @ own.coupling)
        precision.diagonal().add_(self.among_shapes)
        left = Quadratic(self.value + own.log_integral.sum(), slope + self.in_shapes, precision)
        return PairwiseMarginal(*left.without_first(shared_scales), own, changes)


def _sums(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Over its rows, by their chances of being no outlier. ψ is the slope of a noise term's log-density.

    They are the (n, n + 1) gradient in R; the (6, n) sums of 1, ψ², ε², ψ ε, (1 + ψ ε)² and (1 + ψ ε) ψ; and the
    (2, n + 1) sums of the scores in the tails and the outliers, and of their squares.
    """
    noise, pull, in_tails = (x.double() for x in batch.laws[0].in_noise())
    shares, stretch = batch.shares.double(), 1 + pull * noise
    gradient = (pull.T * shares) @ pad(noise, (0, 1), value=1.0)
    gradient.diagonal().add_(shares.sum())
    each = (
        torch.ones_like(noise),
        pull.square(),
        noise.square(),
        stretch - 1,
        stretch.square(),
        stretch * pull,
    )
    scores = torch.cat([shares[:, None] * in_tails, batch.in_outliers()], 1)
    return gradient, shares @ torch.stack(each), torch.stack([scores.sum(0), scores.square().sum(0)])
