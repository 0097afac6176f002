"""What an experiment adds to a few columns directly, on average over its rows."""

from torch import Tensor

from ..._model.factors import DIRECT_SCALE
from .columns import Columns
from .shifts import LEAST_INFORMATION, even_odds
from .sums import Sums

# A threshold: the share of the largest score in its column that a new effect must have.
LEAST_RELATIVE_SCORE = 0.7
# A tolerance: the share of its information that a column keeps, once the hidden values are integrated out.
LEAST_SHARE = 0.2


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


def improved_effects(columns: Columns, sums: Sums, new: Tensor | bool = False) -> Tensor:
    """By one of Newton's steps."""
    slope = sums.scores - columns.direct / DIRECT_SCALE**2
    step = slope / (sums.information * _shares(sums) + DIRECT_SCALE**-2)
    return columns.direct + ((columns.direct != 0) | new) * step.clamp(-1, 1)


def _shares(sums: Sums) -> Tensor:
    """(d,): the variance of a column's scores, over its information."""
    return ((sums.squares + 1) / (sums.information.sum(0) + 1)).clamp(min=LEAST_SHARE)
