"""The marginal likelihood of each DAG, given a Gaussian likelihood of the mechanisms' coefficients.

A graph leaves some of them free, and :mod:`..laplace.mixture` integrates over these.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..._model.terms import Terms
from ..laplace.gaussian import Block, Quadratic
from ..laplace.mixture import CoefficientPrior, Integral, TermPosterior

VALUES_AT_ONCE = 1 << 21  # bounds the memory of a batch of graphs' matrices


@dataclass(frozen=True)
class Evidence:
    """A batch of likelihoods that include their prior probabilities, of the single coefficients and the favoured terms.

    Each of the ``others`` is taken to be independent of the rest: it multiplies the evidence
    of the graphs that it acts in by a factor of its own.

    Attributes:
        common: for each likelihood, the posterior of the terms that act in every graph, which are integrated out.
        places: of the likelihoods' coefficients and then of those, among those that were given.
        scales: of normals that stand for the prior of the likelihoods' coefficients, under the saturated model.
        on: the probability of each of ``terms``, likewise.
        singles: that of each single coefficient.
    """

    likelihoods: Quadratic
    prior: CoefficientPrior
    others: Terms
    log_factors: Tensor
    common: list[Block]
    places: Tensor
    scales: Tensor
    on: Tensor
    singles: Tensor

    @classmethod
    def of(cls, likelihoods: Quadratic, prior: CoefficientPrior, allowed: Tensor) -> Self:
        """``allowed`` is the (n, n) graph of all edges that may be present."""
        found, terms, every = (
            TermPosterior.of(likelihoods, prior, allowed),
            prior.terms,
            torch.ones_like(allowed),
        )
        common = terms.least == 0
        favoured = found.favoured(prior) & ~common
        places, gone = (prior.acting(every, each).nonzero()[:, 0] for each in (favoured, common))
        gone = gone[len(prior.singles) :]
        blocks, left = [], []
        for constant, slope, precision in zip(*vars(likelihoods).values(), strict=True):
            blocks.append(
                Block.of(
                    slope[gone], precision[gone][:, gone], found.scales[gone], precision[gone][:, places]
                )
            )
            left.append(blocks[-1].leaving(Quadratic(constant, slope[places], precision[places][:, places])))
        others = ~favoured & ~common
        return cls(
            Quadratic.stack(left),
            prior.only(favoured),
            terms[others],
            (prior.blocks.off / (1 - found.on))[others].log(),
            blocks,
            torch.cat([places, gone]),
            found.scales[places],
            found.on[favoured],
            found.singles,
        )

    @property
    def terms(self) -> Terms:
        return self.prior.terms

    def complete(self, values: Tensor, choice: int, size: int) -> Tensor:
        """Draws of all ``size`` coefficients that were given, from (draws, D) values of the likelihoods' own."""
        both = torch.cat([values, self.common[choice].given(values, random=True)], 1)
        return values.new_zeros(len(values), size).index_copy(1, self.places, both)

    def choosing(self, which: Tensor) -> Self:
        """Only some of the likelihoods."""
        return replace(self, likelihoods=self.likelihoods[which])

    def roughly(self, graphs: Tensor, choice: Tensor, scales: Tensor) -> Tensor:
        """(K,) log-evidence under one of the likelihoods, and normal priors with these scales."""
        parts = []
        for part in graphs.split(max(1, VALUES_AT_ONCE // len(scales) ** 2)):
            own = scales * self.prior.acting(part)
            parts.append(Present(self.likelihoods, choice.expand(len(part)), own > 0).block(own).log_integral)
        return torch.cat(parts)

    def of_graphs(self, graphs: Tensor) -> Tensor:
        """(likelihoods, K) log-evidence."""
        batch, acting, size = self.likelihoods, self.terms.acting(graphs), self.terms.size
        result = batch.constant[:, None] + self.others.acting(graphs).to(batch.slope) @ self.log_factors
        further = len(self.prior.singles) - graphs[0].numel()
        sizes, kinds = torch.stack([graphs.sum((1, 2)), acting.sum(1)], 1).unique(dim=0, return_inverse=True)
        for kind, (edges, blocks) in enumerate(sizes.tolist()):
            if not (count := edges + further + size * blocks):
                continue
            for which in (
                (kinds == kind).nonzero()[:, 0].split(max(1, VALUES_AT_ONCE // len(result) // count**2))
            ):
                places = self.prior.acting(graphs[which]).nonzero()[:, 1].view(-1, count)
                own = acting[which].nonzero()[:, 1].view(len(which), blocks).repeat(len(result), 1)
                result[:, which] += Integral.of(
                    batch.slope[:, places].flatten(0, 1),
                    batch.precision[:, places[..., None], places[:, None]].flatten(0, 1),
                    self.prior.singles[places[:, : edges + further].repeat(len(result), 1)],
                    self.prior.blocks[own],
                    size,
                ).value.view(len(result), -1)
        return result


class Present:
    """The likelihood of only those coefficients that each of C graphs has, under its own choice of likelihood."""

    def __init__(self, likelihoods: Quadratic, choice: Tensor, present: Tensor) -> None:
        self.places = present.double().topk(max(1, int(present.sum(1).max()))).indices
        self.slope = likelihoods.slope[choice[:, None], self.places]
        self.precision = likelihoods.precision[
            choice[:, None, None], self.places[..., None], self.places[:, None]
        ]

    def block(self, scales: Tensor) -> Block:
        """Their posterior under (C, D) prior scales, which are 0 for the absent."""
        return Block.of(self.slope, self.precision, scales.gather(1, self.places))

    def draw(self, scales: Tensor) -> Tensor:
        drawn = self.block(scales).given(scales.new_zeros(1, 0), random=True)[0]
        return torch.zeros_like(scales).scatter(1, self.places, drawn)
