"""Integrating a Gaussian likelihood over the mechanisms' coefficients, whose priors are mixtures of normals.

The coefficients are some weights, and then some terms' blocks. Each mixture is replaced by one normal that shrinks as
much. As in expectation propagation, the integral is then corrected block by block, which is exact if the blocks are
independent a posteriori.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..._model.linear import WEIGHT_SCALES
from ..._model.terms import OFF, TERM_SCALES, Terms
from .gaussian import Block, Quadratic

FAVOURED = 3.0  # a budget: the Bayes factor under which a term changes a graph's evidence too little to need more care
PASSES = 3  # a budget; more change a log-evidence by under 0.1


@dataclass(frozen=True)
class Integral:
    """For K likelihoods of D coefficients, which end with G blocks.

    Attributes:
        value: (K,), its logarithm.
        scales: (K, D), of the normals that stand for the prior.
        log_probs: (K, G, 4), the posterior of each block's scale among ``TERM_SCALES``.
    """

    value: Tensor
    scales: Tensor
    log_probs: Tensor

    @classmethod
    def of(
        cls,
        slope: Tensor,
        precision: Tensor,
        shares: Tensor,
        size: int,
        passes: int = PASSES,
        first: float = 1.0,
    ) -> Self:
        """``shares`` is the prior that goes with ``log_probs``. The blocks start with the scale ``first``."""
        (copies, count, _), options = shares.shape, slope.new_tensor(TERM_SCALES).square()
        split, log_shares = slope.shape[1] - count * size, shares.log()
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
                ratios = options / current[:, own.start, None]
                ratio = _tilted(mean[:, own], covariance[:, own, own], ratios, log_shares[:, k])[1]
                variances[:, own] *= ratio[:, None]
                _rescale(mean, covariance, own, ratio)
            spreads, weights = covariance.diagonal(dim1=1, dim2=2)[:, :split, None, None], mixture(slope)
            gains, ratio = _tilted(
                mean[:, :split, None], spreads, weights[0] / current[:, :split, None], weights[1]
            )
            variances[:, :split] *= ratio
        blocks = covariance[:, split:, split:].view(copies, count, size, count, size).diagonal(dim1=1, dim2=3)
        means, ratios = mean[:, split:].view(copies, count, size), options / current[:, split::size, None]
        each = _tilted(means, blocks.movedim(-1, 1), ratios, log_shares)[0]
        value = block.log_integral + gains.logsumexp(-1).sum(-1) + each.logsumexp(-1).sum(-1)
        return cls(value, block.scales, each.log_softmax(-1))


def mixture(like: Tensor) -> tuple[Tensor, Tensor]:
    """The variances of the weights' prior, and their log-probabilities."""
    scales, shares = like.new_tensor(list(WEIGHT_SCALES.items())).T
    return scales.square(), shares.log()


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


def places_of(graph: Tensor, terms: Tensor, size: int) -> Tensor:
    """Those of the coefficients of a graph's edges and of some (G,) terms. Weights have a row for each effect."""
    return torch.cat([graph.T.flatten(), terms.repeat_interleave(size)]).nonzero()[:, 0]


@dataclass(frozen=True)
class TermPosterior:
    """Of G terms under one graph, which may have cycles, and the best of a batch of likelihoods.

    Attributes:
        on: (G,), the probability that each is on; 0 if it does not act.
        alone: (G,), the same if all others were off.
        scales: of the normals that stand for the prior of all coefficients; 0 for those that do not act.
    """

    on: Tensor
    alone: Tensor
    scales: Tensor

    @classmethod
    def of(cls, likelihoods: Quadratic, terms: Terms, graph: Tensor) -> Self:
        acting, like = terms.acting(graph), likelihoods.slope
        places, shares = places_of(graph, acting, terms.size), terms.shares[acting][None].to(like)
        slope, precision = like[:, places], likelihoods.precision[:, places[:, None], places]
        # The choice of likelihood is made with no term on, and with all.
        widths = [torch.where(places < graph.numel(), max(WEIGHT_SCALES), s).to(like) for s in (OFF, 1.0)]
        rough = torch.stack([Block.of(slope, precision, scales).log_integral for scales in widths])
        best = (likelihoods.constant + rough).argmax(1).unique()
        found = Integral.of(
            slope[best], precision[best], shares.expand(len(best), -1, -1), terms.size, 2 * PASSES
        )
        k = (likelihoods.constant[best] + found.value).argmax()
        alone = Integral.of(slope[best[k, None]], precision[best[k, None]], shares, terms.size, 1, OFF)
        on, by_itself = (
            like.new_zeros(len(terms)).masked_scatter(acting, -each[:, 0].expm1())
            for each in (found.log_probs[k], alone.log_probs[0])
        )
        return cls(on, by_itself, torch.zeros_like(like[0]).index_copy(0, places, found.scales[k]))

    def favoured(self, terms: Terms) -> Tensor:
        """(G,) booleans: those that the rows speak for, with the others or alone."""
        on, off = self.on.maximum(self.alone), terms.shares[:, 0]
        return on * off >= FAVOURED * (1 - on) * (1 - off)
