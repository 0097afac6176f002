"""What an experiment adds to a few columns directly, on average over its rows."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.factors import DIRECT_SCALE
from .columns import Columns, leverages
from .sums import Sums
from .table import Table

# A threshold: with less on a column in the median environment, its mean is far from normal.
LEAST_INFORMATION = 3.0
DIRECT_SPREAD = 20.0  # of a direct effect's prior, in standard errors. An experiment is expected to have one
# A threshold: the share of the largest score in its column that a new effect must have.
LEAST_RELATIVE_SCORE = 0.7
# A tolerance: the share of its information that a column keeps, once the hidden values are integrated out.
LEAST_SHARE = 0.2


def even_odds(columns: int) -> float:
    """The standard errors at which a column's shift is as likely a direct effect as not."""
    return math.sqrt(2 * math.log(columns * DIRECT_SPREAD))


def clearest(columns: Columns, sums: Sums) -> Tensor:
    """(E, d) booleans: new effects. One leaks into other columns and other experiments, so few are added at a time."""
    scores, information = sums.scores / _shares(sums), sums.information / _shares(sums)
    sizes, informed = (
        columns.factors.law.normal_scores(scores, information).abs(),
        information >= LEAST_INFORMATION,
    )
    scale = ((sizes.square() * informed).sum(1) / informed.sum(1).clamp(min=1)).clamp(min=1).sqrt()
    sizes = sizes / scale[:, None] * (columns.direct == 0)
    largest = (sizes == sizes.amax(1, keepdim=True)) & (sizes > LEAST_RELATIVE_SCORE * sizes.amax(0))
    return largest & (sizes > even_odds(sizes.shape[1]))


def improved(
    columns: Columns, sums: Sums, table: Table, targeted: Tensor, new: Tensor | bool = False
) -> Columns:
    """The M step, with the direct effects. An effect that no longer stands out is dropped.

    A column's intercept and its direct effects can stand in for each other. So the intercept of such a column follows
    the environments that leave it alone, and each effect takes up the rest of its own environment's misfit.
    """
    # Of a change in a column's signal, the rows' hidden values take up all but this share.
    shares = (1 - leverages(columns.factors, sums) / sums.counts.clamp(min=1)).clamp(LEAST_SHARE, 1)
    law, information, precision = columns.factors.law, sums.information * shares, DIRECT_SCALE**-2
    sizes = law.normal_scores(sums.scores, sums.information, shares * columns.direct).abs() / shares.sqrt()
    kept = ((columns.direct != 0) & (sizes > even_odds(sizes.shape[1]))) | new
    pull, others = precision * columns.direct * kept, information * ~kept
    scores = sums.scores + others * columns.direct  # without the effects that are dropped, to first order
    misfit, weight = (scores * ~kept + pull).sum(0) * kept.any(0), others.sum(0) + precision
    baseline = law.step(misfit, weight)
    direct = kept * (columns.direct + law.step(scores - pull, information + precision) - baseline)

    # The other loadings are fitted to what those steps leave of the scores.
    left = torch.where(kept, pull, scores - misfit * others / weight)
    features = table.by_environment(columns.factors.features(sums.modes, table.known)) / table.sizes[:, None]
    found = columns.improved(
        replace(sums, slope=sums.slope + (left - sums.scores).T @ features), table, targeted
    )
    loadings = found.factors.loadings + pad(baseline[:, None], (features.shape[1] - 1, 0))
    return replace(found, factors=replace(found.factors, loadings=loadings), direct=direct)


def _shares(sums: Sums) -> Tensor:
    """(d,): the variance of a column's scores, over its information."""
    return ((sums.squares + 1) / (sums.information.sum(0) + 1)).clamp(min=LEAST_SHARE)
