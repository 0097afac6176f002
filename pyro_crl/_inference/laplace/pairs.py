"""The saturated model's log-likelihood to second order, for many latents with linear mechanisms.

This is the library's own model's information in closed form, where that from each row's scores would cost too much.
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

from ..._model.drift import HeavyTailed, used_entries
from ..._model.sites import Sites
from ..space import Space, weights_of
from ..traces import Site, log_density
from .gaussian import Block, Quadratic
from .saturated import Saturated
from .scores import missed_curvature

DRAWS = 100  # a budget, for the variances of the environments' own parameters


@dataclass(frozen=True)
class Changes:
    """How the parameters change each environment's R at a point without drift, with (E, n) ``targets``.

    The P = n (n + 1) / 2 pairs are (R_ij, R_ji) for i > j, and (R_ii, R_in). Each has four parameters of the
    environment's own, some of them idle: the drift of both entries, and the target's log-precision and mean.
    """

    space: Space
    values: Sites
    targets: Tensor

    @cached_property
    def slopes(self) -> Tensor:
        """(E, n): of a target's noise term in its latent, and 0 for any other latent."""
        return self.targets * self.values["intervened_precision"][:, 0].sqrt()

    @cached_property
    def entries(self) -> Tensor:
        """(P, 2): the pairs' places in a flattened R."""
        n = self.targets.shape[1]
        i, j = torch.tril_indices(n, n, device=self.targets.device)
        return torch.stack([i * (n + 1) + j, torch.where(i == j, i * (n + 1) + n, j * (n + 1) + i)], 1)

    @cached_property
    def diagonal(self) -> Tensor:
        """(P,) booleans."""
        return self.entries[:, 0] % (self.targets.shape[1] + 2) == 0

    @cached_property
    def inputs(self) -> Tensor:
        """(E, n + 1, n + 1): the map from (ε, 1) back to (y, 1)."""
        head, eye = self.values["unmixing"], torch.eye(self.targets.shape[1]).to(self.slopes)
        last = pad(torch.zeros_like(head[:1, 1:]), (0, 1), value=1.0)
        own = self.slopes[..., None] * torch.cat(
            [eye.expand(len(self.slopes), -1, -1), -self.values["intervened_mean"].mT], -1
        )
        forward = own.where(self.targets[..., None], pad(eye - weights_of(self.values), (0, 1))) @ torch.cat(
            [head, last]
        )
        return torch.cat([forward, last.expand(len(forward), -1, -1)], 1).inverse()

    @cached_property
    def gains(self) -> Tensor:
        """(E, 2, n): the factors on each row of B and of Θ."""
        return torch.stack([~self.targets, self.slopes], 1)

    @cached_property
    def design(self) -> Tensor:
        """(E, P, 2, 4): the slopes of each pair in its own parameters."""
        design = self.inputs.new_zeros(len(self.targets), len(self.entries), 2, 4)
        design[..., 0, 0], design[..., 1, 1] = 1, self.diagonal
        design[:, self.diagonal, 0, 2] = self.targets.to(design) / 2
        design[:, self.diagonal, 1, 3] = -self.slopes
        return design

    @cached_property
    def places(self) -> Tensor:
        """(P, 4): of those among an environment's L flat parameters, and L for an idle one."""
        own, n = self.space.own, self.targets.shape[1]
        index, used = (
            torch.arange(self.width, device=self.targets.device),
            used_entries(n).to(self.targets.device),
        )
        drift = torch.full_like(used, self.width, dtype=torch.long).masked_scatter(used, index[own["drift"]])
        places = pad(drift.flatten()[self.entries], (0, 2), value=self.width)
        places[self.diagonal, 2:] = torch.stack(
            [index[own["intervened_precision"]], index[own["intervened_mean"]]], 1
        )
        return places

    @property
    def width(self) -> int:
        """L."""
        return max(place.stop for place in self.space.own.values())

    def by_pair(self, own: Tensor) -> Tensor:
        return pad(own, (0, 1))[..., self.places]

    def as_matrices(self, pairs: Tensor) -> Tensor:
        """From (..., P, 2) values to (..., n, n + 1)."""
        return pairs.flatten(-2)[..., self.entries.flatten().argsort()].unflatten(
            -1, self.values["unmixing"].shape
        )

    def of_shared(self, shared: Tensor) -> Tensor:
        """(..., E, P, 2), from (..., G) changes."""
        step, at = self.space.parts(shared, shared.new_zeros(0, self.width)), self.values
        usual = step["unmixing"] - weights_of(at) @ step["unmixing"] - weights_of(step) @ at["unmixing"]
        rows = torch.einsum("eki,...kia->...eia", self.gains, torch.stack([usual, step["unmixing"]], -3))
        return (rows @ self.inputs).flatten(-2)[..., self.entries]

    def in_shared(self, in_rows: Tensor) -> Tensor:
        """From (..., 2, n, n + 1) slopes in B and Θ to (..., G) slopes, which are 0 for tails and outliers."""
        (usual, own), at, places = in_rows.unbind(-3), self.values, self.space.shared
        head, weights = places["unmixing"], places["coefficients"]
        in_head = pad(
            (own + usual - weights_of(at).T @ usual).flatten(-2), (head.start, weights.start - head.stop)
        )
        return torch.cat([in_head, (usual @ -at["unmixing"].T).flatten(-2)], -1)

    def slope(self, pairs: Tensor) -> Tensor:
        """(G,), from the (E, P, 2) slopes in R."""
        return self.in_shared(
            torch.einsum("eki,eia->kia", self.gains, self.as_matrices(pairs) @ self.inputs.mT)
        )

    def information(self, pairs: Tensor) -> Tensor:
        """(G, G), from the (E, P, 2, 2) information in R."""
        n, inputs, gains = self.targets.shape[1], self.inputs, self.gains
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
        return shared, self._flat(values)

    def variances(self, weights: Block) -> tuple[Tensor, Tensor]:
        """The part of an environment's own that comes from the shared parameters is estimated from draws."""
        shared, own = self.shared.joint_root(weights.root), self.own.root
        changes = self.changes.of_shared(torch.randn(DRAWS, len(shared)).to(shared) @ shared.T).movedim(0, -1)
        each = own.square().sum(-1) + (own @ self.own.coupling @ changes).square().mean(-1)
        return shared.square().sum(1), self._flat(each.minimum(self.own.scales.square())[..., None])[0]

    def _flat(self, values: Tensor) -> Tensor:
        """From (E, P, 4, draws) values to (draws, E, L)."""
        flat = values.new_zeros(len(values), self.changes.width + 1, values.shape[-1])
        return flat.index_add_(1, self.changes.places.flatten(), values.flatten(1, 2))[:, :-1].movedim(-1, 0)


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
    def of(cls, saturated: Saturated, values: Sites) -> Self:
        """Each product of two noise terms' functions has the product of their means, in its own environment."""
        space, targets, like = saturated.space, saturated.layout.targets, values["tails"]
        changes, n, value = Changes(space, values, targets), len(like), like.new_zeros(())
        gradient, moments = like.new_zeros(len(targets), n, n + 1), like.new_zeros(len(targets), 6, n)
        in_shapes = like.new_zeros(2, space.shared["curves"].stop)
        for blocks in saturated.blocks:
            sites = saturated.sites_of(values, blocks)
            own, value = (
                _sums(sites["latents"], like, blocks.weights),
                value + (log_density(sites) * blocks.weights).sum(),
            )
            gradient.index_add_(0, blocks.environments, own[0])
            moments.index_add_(0, blocks.environments, own[1])
            in_shapes[:, space.shared["tails"]] += own[2][:, :-1]
            in_shapes[:, space.shared["outliers"]] += own[2][:, -1:]
        rows, pulls, squares, products, stretches, skews = moments.unbind(1)
        same = torch.cat([pulls[..., None] * (squares / rows)[:, None], pulls[..., None]], -1)
        cross = pad(products[..., None] * (products / rows)[:, None], (0, 1))
        same.diagonal(dim1=1, dim2=2).copy_(stretches)
        cross.diagonal(dim1=1, dim2=2).copy_(skews)
        information = same.flatten(1)[:, changes.entries].diag_embed()
        information[..., 0, 1] = information[..., 1, 0] = cross.flatten(1)[:, changes.entries[:, 0]]
        slope, among = in_shapes[0], in_shapes[1] + missed_curvature(saturated, in_shapes[0])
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


def _sums(site: Site, tails: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Over the rows of each block of the site ``latents``, by their chances of being no outlier.

    ψ is the slope of a noise term's log-density. The sums are the (n, n + 1) gradient in R; the (6, n) sums of 1, ψ²,
    ε², ψ ε, (1 + ψ ε)² and (1 + ψ ε) ψ; and the (2, n + 1) sums of the scores in the tails and the outliers, and of
    their squares.
    """
    law, z = site["fn"], site["value"]
    noise, ordinary = law.ordinary.transforms[-1].inv(z).double(), torch.sub(*law.parts(z)).sigmoid().double()
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (noise, tails.expand_as(noise))]
        pull, in_tails = torch.autograd.grad(HeavyTailed(inputs[1]).log_prob(inputs[0]).sum(), inputs)
    shares, stretch = ordinary * weights, 1 + pull * noise
    gradient = (pull * shares[..., None]).mT @ pad(noise, (0, 1), value=1.0)
    gradient.diagonal(dim1=1, dim2=2).add_(shares.sum(1, keepdim=True))
    each = (
        torch.ones_like(noise),
        pull.square(),
        noise.square(),
        stretch - 1,
        stretch.square(),
        stretch * pull,
    )
    in_outliers = (1 - ordinary - law.log_odds.sigmoid()) * weights
    scores = torch.cat([shares[..., None] * in_tails, in_outliers[..., None]], -1).flatten(0, 1)
    moments = torch.einsum("br,kbrn->bkn", shares, torch.stack(each))
    return gradient, moments, torch.stack([scores.sum(0), scores.square().sum(0)])
