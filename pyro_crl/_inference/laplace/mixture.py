"""Integrating a Gaussian likelihood over the mechanisms' coefficients, whose priors are mixtures of normals.

The coefficients are some single numbers, and then some terms' blocks. Each mixture is replaced by one normal that
shrinks as much. As in expectation propagation, the integral is then corrected block by block, which is exact if the
blocks are independent a posteriori.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.scale_mixtures import OFF, ScaleMixture, as_scale_mixture, entries_of
from ..._model.terms import Terms
from ..space import CURVES, WEIGHTS
from .gaussian import Block, Quadratic
from .prior import Prior
from .saturated import Saturated

FAVOURED = 3.0  # a budget: the Bayes factor under which a term changes a graph's evidence too little to need more care
PASSES = 3  # a budget; more change a log-evidence by under 0.1


@dataclass(frozen=True)
class Mixtures:
    """The (..., C) variances and log-probabilities of some mixtures' components. The first is the one that is off."""

    variances: Tensor
    log_shares: Tensor

    @classmethod
    def of(cls, laws: list[ScaleMixture]) -> Self:
        """Of all the laws' entries in turn."""
        most, variances, shares = max(law.scales.shape[-1] for law in laws), [], []
        for law in laws:
            scales, own = (
                pad(x.reshape(-1, x.shape[-1]).double(), (0, most - x.shape[-1]))
                for x in (law.scales, law.shares)
            )
            off = scales <= 2 * OFF
            variances.append(pad(scales.square().masked_fill(off, 1), (1, 0), value=OFF**2))
            shares.append(torch.cat([(own * off).sum(1, keepdim=True), own * ~off], 1))
        used = (joined := torch.cat(shares)).any(0).index_fill(0, joined.new_zeros(1, dtype=torch.long), True)
        return cls(torch.cat(variances)[:, used], joined[:, used].log())

    def __getitem__(self, which: Tensor | slice | int | None) -> "Mixtures":
        return Mixtures(self.variances[which], self.log_shares[which])

    def __len__(self) -> int:
        return self.variances.shape[-2]

    @property
    def off(self) -> Tensor:
        return self.log_shares[..., 0].exp()

    @property
    def widest(self) -> Tensor:
        """The largest scale."""
        return (self.variances * (self.log_shares > -torch.inf)).amax(-1).sqrt()


@dataclass(frozen=True)
class CoefficientPrior:
    """The mixtures of the single coefficients, and of the terms.

    The first n² single ones are the weights, with a row for each effect. Any others act in every graph.
    """

    singles: Mixtures
    blocks: Mixtures
    terms: Terms

    @classmethod
    def of(cls, saturated: Saturated, prior: Prior) -> Self:
        laws = {}
        for name in saturated.space.mixtures:
            value = prior.values[name]
            law = as_scale_mixture(name, entries_of(prior.sites[name]["fn"]), value)
            laws[name] = law.expand((len(value), 1) if name == CURVES else value.shape)
        laws[WEIGHTS] = ScaleMixture(laws[WEIGHTS].scales[:, :-1], laws[WEIGHTS].shares[:, :-1])
        blocks = Mixtures.of([laws.pop(CURVES)])
        return cls(Mixtures.of(list(laws.values())), blocks, saturated.terms)

    def only(self, terms: Tensor) -> Self:
        return replace(self, blocks=self.blocks[terms], terms=self.terms[terms])

    def acting(self, graphs: Tensor, terms: Tensor | None = None) -> Tensor:
        """(..., D) booleans: the coefficients that act in some graphs, or those of their edges and of these terms."""
        edges, terms = graphs.mT.flatten(-2), self.terms.acting(graphs) if terms is None else terms
        singles = pad(edges, (0, len(self.singles) - edges.shape[-1]), value=True)
        return torch.cat([singles, terms.repeat_interleave(self.terms.size, -1)], -1)


@dataclass(frozen=True)
class Integral:
    """For K likelihoods of D coefficients, which end with G blocks.

    Attributes:
        value: (K,), its logarithm.
        scales: (K, D), of the normals that stand for the prior.
        log_probs: (K, G, C), the posterior of each block's component.
        singles: (K, S, C), likewise.
    """

    value: Tensor
    scales: Tensor
    log_probs: Tensor
    singles: Tensor

    @classmethod
    def of(
        cls,
        slope: Tensor,
        precision: Tensor,
        singles: Mixtures,
        blocks: Mixtures,
        size: int,
        passes: int = PASSES,
        first: float = 1.0,
    ) -> Self:
        """The mixtures have a leading dimension of K or 1. The blocks start with the scale ``first``."""
        copies, count, split = len(slope), len(blocks), len(singles)
        variances = torch.ones_like(slope)
        variances[:, split:] = first**2
        for left in range(passes - 1, -1, -1):
            block, current = Block.of(slope, precision, variances.sqrt()), variances.clone()
            # The posterior, in units of the present prior.
            covariance = torch.cholesky_inverse(block.factor)
            mean = (covariance @ (slope * block.scales)[..., None])[..., 0]
            # Terms go one at a time, or two that explain the same thing would both turn off.
            for k in range(count if left else 0):
                own = slice(split + k * size, split + (k + 1) * size)
                ratios = blocks.variances[:, k] / current[:, own.start, None]
                ratio = _tilted(mean[:, own], covariance[:, own, own], ratios, blocks.log_shares[:, k])[1]
                variances[:, own] *= ratio[:, None]
                _rescale(mean, covariance, own, ratio)
            spreads = covariance.diagonal(dim1=1, dim2=2)[:, :split, None, None]
            ratios = singles.variances / current[:, :split, None]
            gains, ratio = _tilted(mean[:, :split, None], spreads, ratios, singles.log_shares)
            variances[:, :split] *= ratio
        among = covariance[:, split:, split:].view(copies, count, size, count, size).diagonal(dim1=1, dim2=3)
        means, ratios = (
            mean[:, split:].view(copies, count, size),
            blocks.variances / current[:, split::size, None],
        )
        each = _tilted(means, among.movedim(-1, 1), ratios, blocks.log_shares)[0]
        value = block.log_integral + gains.logsumexp(-1).sum(-1) + each.logsumexp(-1).sum(-1)
        return cls(value, block.scales, each.log_softmax(-1), gains.log_softmax(-1))


def _tilted(mean: Tensor, covariance: Tensor, ratios: Tensor, log_shares: Tensor) -> tuple[Tensor, Tensor]:
    """What a block's integral gains, with their log-probability, if its prior variance is multiplied by some ratios.

    Also returns the one ratio that shrinks the block as much as their mixture does.
    """
    spreads = covariance[..., 0]
    if mean.shape[-1] > 1:
        spreads, axes = torch.linalg.eigh(covariance)
        mean = (mean[..., None, :] @ axes)[..., 0, :]
    spreads, ratio = spreads.clamp(1e-14, 1)[..., None, :], ratios[..., None]
    stretch = ratio * (1 - spreads) + spreads
    gains = log_shares - (stretch.log() + mean[..., None, :].square() * (1 - ratio) / stretch).sum(-1) / 2
    kept = gains.softmax(-1) / (1 + ratios * (1 / spreads - 1).mean(-1))
    return gains, (kept * ratios).sum(-1) / kept.sum(-1)


def _rescale(mean: Tensor, covariance: Tensor, own: slice, ratio: Tensor) -> None:
    """Update a posterior in place, for one block's prior variance being multiplied by (K,) ratios."""
    change, rows = (1 / ratio - 1)[:, None, None], covariance[:, own].clone()
    inner = change * rows[..., own] + torch.eye(rows.shape[1]).to(rows)
    response = torch.linalg.solve(inner, change * rows)
    mean -= (mean[:, None, own] @ response)[:, 0]
    covariance.baddbmm_(rows.mT, response, alpha=-1)


@dataclass(frozen=True)
class TermPosterior:
    """Of G terms under one graph, which may have cycles, and the best of a batch of likelihoods.

    Attributes:
        on: (G,), the probability that each is on; 0 if it does not act.
        alone: (G,), the same if all others were off.
        scales: of the normals that stand for the prior of all coefficients; 0 for those that do not act.
        singles: (S,), the probability that each single coefficient is on.
    """

    on: Tensor
    alone: Tensor
    scales: Tensor
    singles: Tensor

    @classmethod
    def of(cls, likelihoods: Quadratic, prior: CoefficientPrior, graph: Tensor) -> Self:
        terms, like, free = prior.terms, likelihoods.slope, prior.acting(graph)
        acting, places = terms.acting(graph), free.nonzero()[:, 0]
        singles, blocks = prior.singles[free[: len(prior.singles)]][None], prior.blocks[acting][None]
        slope, precision = like[:, places], likelihoods.precision[:, places[:, None], places]
        # The choice of likelihood is made with no term on, and with all.
        widths = [pad(singles.widest[0], (0, len(places) - len(singles)), value=s) for s in (OFF, 1.0)]
        rough = torch.stack([Block.of(slope, precision, scales).log_integral for scales in widths])
        best = (likelihoods.constant + rough).argmax(1).unique()
        found = Integral.of(slope[best], precision[best], singles, blocks, terms.size, 2 * PASSES)
        k = (likelihoods.constant[best] + found.value).argmax()
        alone = Integral.of(
            slope[best[k, None]], precision[best[k, None]], singles, blocks, terms.size, 1, OFF
        )
        on, by_itself = (
            like.new_zeros(len(terms)).masked_scatter(acting, -each[:, 0].expm1())
            for each in (found.log_probs[k], alone.log_probs[0])
        )
        each = like.new_zeros(len(prior.singles)).index_copy(
            0, places[: len(singles)], -found.singles[k, :, 0].expm1()
        )
        return cls(on, by_itself, torch.zeros_like(like[0]).index_copy(0, places, found.scales[k]), each)

    def favoured(self, prior: CoefficientPrior) -> Tensor:
        """(G,) booleans: those that the rows speak for, with the others or alone."""
        on, off = self.on.maximum(self.alone), prior.blocks.off
        return on * off >= FAVOURED * (1 - on) * (1 - off)
