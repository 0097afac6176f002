"""Columns that count the rows: clocks, and the numbers of rows or wells."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.stats import chi2, rankdata

from ..tables import GLANCED_ROWS, glance, listing

# A threshold: the rank correlation with the row number above which a column is a clock.
CLOCK_CORRELATION = 0.9
# Of the test that a column is too evenly spread to have been measured; low, as all columns are tested.
SIGNIFICANCE = 1e-6
LIST_THEM = "List the measurements with columns=, and include it only if it is one."


def refuse_clocks(x: np.ndarray, columns: Sequence[Hashable], where: str) -> None:
    ranks = rankdata(glance(x), axis=0)
    ranks -= ranks.mean(0)
    row = np.arange(len(ranks)) - (len(ranks) - 1) / 2
    rising = abs(row @ ranks) > CLOCK_CORRELATION * np.linalg.norm(row) * np.linalg.norm(ranks, axis=0)
    # A counter that starts again, as on each plate, mostly takes one step.
    steps = np.diff(x[:GLANCED_ROWS], axis=0)
    usual = np.median(steps, 0)
    rising |= (usual != 0) & (np.isclose(steps, usual, atol=0).mean(0) > 0.5 + len(steps) ** -0.5)
    if rising.any():
        raise ValueError(
            f"{where} has column {listing(columns[i] for i in np.flatnonzero(rising).tolist())}, which rises or falls "
            f"with the row number like a clock. {LIST_THEM}"
        )


def refuse_numbering(x: np.ndarray, columns: Sequence[Hashable], where: str) -> None:
    """Row and well numbers, in any order, fill their range more evenly than independent draws of any law would."""
    widths = np.ptp(x, 0)  # that of a constant is 0, where rounding can leave it a standard deviation
    for place in np.flatnonzero((widths > 0) & (x.std(0) > widths / 5)).tolist():
        levels, counts = np.unique(x[:, place], return_counts=True)
        steps = min(np.ptp(levels) / np.diff(levels).min() + 1, len(x) ** 3.0)
        if counts.min() == counts.max() > 1:  # as when wells are numbered 101 to 112, 201 to 212 and so on
            steps = len(levels)
        pearson = steps * (counts @ counts) / len(x) - len(x)
        if chi2.cdf(pearson + steps / len(x), steps - 1) < SIGNIFICANCE:
            raise ValueError(
                f"{where} has column {columns[place]!r}, whose values are spread too evenly to be measured, like "
                f"the numbers of rows or wells. {LIST_THEM}"
            )
