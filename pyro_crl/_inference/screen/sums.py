"""One pass over the rows: a step on each row's hidden values, and the sums that the columns are then fitted to."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..._model.factors import Factors, products
from .table import Table


@dataclass(frozen=True)
class Sums:
    """Of the log-likelihood to second order. f is a row's features, w a value's curvature and r its score.

    Attributes:
        modes: (N, h).
        covariances: (E, h, h), summed over each environment's rows.
        second: (d, ·), the upper triangle of Σ w E[f fᵀ].
        slope: (d, p), Σ r f at the new modes.
        at_modes: (d, p), Σ w f times the hidden values' part of the signal.
        scores: (E, d), Σ r.
        information: (E, d), Σ E[w].
        squares: (d,), Σ r².
        pearson: (d,), Σ r² / E[w], with the weights that the law gives the values.
        counts: (d,), the sum of those weights. Without clipping it counts the values that are not missing.
    """

    modes: Tensor
    covariances: Tensor
    second: Tensor
    slope: Tensor
    at_modes: Tensor
    scores: Tensor
    information: Tensor
    squares: Tensor
    pearson: Tensor
    counts: Tensor

    def __add__(self, later: Self) -> Self:
        """With those of the environments that follow."""
        stacked = "modes", "covariances", "scores", "information"
        both = {name: (value, getattr(later, name)) for name, value in vars(self).items()}
        return type(self)(*(torch.cat(x) if name in stacked else torch.add(*x) for name, x in both.items()))

    @classmethod
    def of(
        cls, factors: Factors, table: Table, direct: Tensor, modes: Tensor, means: Tensor, precision: Tensor
    ) -> Self:
        """``direct`` is (E, d), and ``means`` is the (E, h) prior mean of the hidden values."""
        (d, p), h, zeros = factors.loadings.shape, factors.hidden, modes.new_zeros
        shapes = (
            (len(means), h, h),
            (d, p * (p + 1) // 2),
            (d, p),
            (d, p),
            direct.shape,
            direct.shape,
            d,
            d,
            d,
        )
        sums = cls(torch.empty_like(modes), *(zeros(shape) for shape in shapes))
        for chunk in table.chunks():
            e = chunk.environment
            step = factors.step(chunk.x, chunk.known, direct[e], modes[chunk.rows], means[e], precision)
            features, found = factors.features(step.mode, chunk.known), step.derivatives
            score = found.score.addcmul_(found.curvature, step.moves, value=-1)
            sums.modes[chunk.rows] = step.mode
            sums.covariances[e] += step.covariance.sum(0)
            sums.second.addmm_(found.curvature.T, products(features, step.covariance))
            sums.slope.addmm_(score.T, features)
            sums.at_modes.addmm_((step.mode @ factors.loadings[:, :h].T).mul_(found.curvature).T, features)
            sums.scores[e] += score.sum(0)
            sums.information[e] += found.information.sum(0)
            sums.squares.add_(score.square_().sum(0))
            weights = factors.law.weights(found.information, factors.dispersion)
            sums.pearson.add_(score.div_(found.information + 1e-12).mul_(weights).sum(0))
            sums.counts.add_(weights.sum(0))
        return sums
