"""Numbers in a table that are no measurements: clocks, row numbers, summary rows and copies."""

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.stats import chi2, rankdata

from .tables import GLANCE, glance, listing

CLOCK = 0.9  # rank correlation with the row number
CHANCE = 1e-7  # at which a column's values are too evenly spread to have been measured
SUMMARY_CHANCE = 1e-6  # at which rows are too close to summaries of the others
SUMMARY_ROWS, SUMMARY_COLUMNS = 8, 24  # that are looked at, the rows at each end; a budget
COPIED_ROWS, COPIED_SHARE = 10, 0.02  # fewer copies can be a sensor's limits, and add next to no evidence
TILED_ROWS = 25  # so many distinct rows all recur an even number of times with a chance under CHANCE
LIST_THEM = "List the measurements with columns=, and include it only if it is one."


def refuse_clocks(x: np.ndarray, columns: Sequence[Hashable], where: str) -> None:
    ranks = rankdata(glance(x), axis=0)
    ranks -= ranks.mean(0)
    row = np.arange(len(ranks)) - (len(ranks) - 1) / 2
    rising = abs(row @ ranks) > CLOCK * np.linalg.norm(row) * np.linalg.norm(ranks, axis=0)
    if rising.any():
        raise ValueError(
            f"{where} has column {listing(columns[i] for i in np.flatnonzero(rising).tolist())}, which rises or falls "
            f"with the row number like a clock. {LIST_THEM}"
        )


def refuse_numbering(x: np.ndarray, columns: Sequence[Hashable], where: str) -> None:
    """Row and well numbers, in any order, fill their range more evenly than independent draws of any law would."""
    for place in np.flatnonzero(x.std(0) > np.ptp(x, 0) / 5).tolist():
        levels, counts = np.unique(x[:, place], return_counts=True)
        steps = min(np.ptp(levels) / np.diff(levels).min() + 1, len(x) ** 3.0)
        if counts.min() == counts.max() > 1:  # as when wells are numbered 101 to 112, 201 to 212 and so on
            steps = len(levels)
        pearson = steps * (counts @ counts) / len(x) - len(x)
        if chi2.cdf(pearson + 1, steps - 1) < CHANCE:
            raise ValueError(
                f"{where} has column {columns[place]!r}, whose values are spread too evenly to be measured, like "
                f"the numbers of rows or wells. {LIST_THEM}"
            )


def refuse_summaries(x: np.ndarray, columns: Sequence[Hashable], where: str) -> None:
    """Look for a row near either end that is the mean, the sum or the like of the rows before or after."""
    places = np.flatnonzero(np.ptp(glance(x[SUMMARY_ROWS:-SUMMARY_ROWS]), 0))[
        : min(SUMMARY_COLUMNS, len(x) // 3)
    ]
    for step in (1, -1) if len(places) else ():
        rows, numbers = x[::step, places], np.arange(1, len(x) + 1)[::step]
        for cut in range(len(x) - SUMMARY_ROWS, len(x)):
            # Two columns rule out nearly every cut, at a fraction of the cost.
            if not any(_matches(rows[:cut, :2], rows[cut:, :2])):
                continue
            if found := _summary(rows[:cut], rows[cut:]):
                name, row = found[0], cut + found[1]
                raise ValueError(
                    f"{where} has the {name} of its other rows as row {numbers[row]} of {len(x)}, such as "
                    f"{rows[row, 0]:g} in column {columns[places[0]]!r}. Delete every row that summarises others."
                )


def _summary(body: np.ndarray, rows: np.ndarray) -> tuple[str, int] | None:
    """A statistic that one of the rows equals, if such matches are no coincidence."""
    mean, spread, some = body.mean(0), body.std(0, ddof=1), body[:GLANCE]
    # Each column's spread given those before it: a match in one that they nearly fix is no further evidence.
    own = abs(np.linalg.qr(some - mean).R.diagonal()) / len(some) ** 0.5 + 1e-12 * spread
    chances: dict[int, tuple[float, str]] = {}
    for name, row, value, tolerance in _matches(body, rows):
        width, distance = np.maximum(abs(rows[row] - value), _last_digit(rows[row]) / 2), abs(body - value)
        if rows[row].any() and not (distance <= tolerance).all(1).any():
            far = 1 + (np.square(value - mean) / spread**2).mean()
            chance = np.maximum((distance <= width).mean(0), width / own).clip(max=1).prod() / far**2
            chances[row] = min(chances.get(row, (1, name)), (chance, name))
    if math.prod(min(1, SUMMARY_ROWS * chance) for chance, _ in chances.values()) > SUMMARY_CHANCE:
        return None
    row = min(chances)
    return chances[row][1], row


def _matches(body: np.ndarray, rows: np.ndarray) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """Each statistic that a row equals to the digits that it shows: its name, the row, its value and the tolerance."""
    n, mean = len(body), body.mean(0)
    statistics = {
        "mean": mean,
        "sum": n * mean,
        "standard deviation": body.std(0, ddof=1),
        "median": np.median(body, 0),
        "minimum": body.min(0),
        "maximum": body.max(0),
        "count": np.full_like(mean, n),
    }
    rounding, shown = _last_digit(body[:100]).min(0) / 2, _last_digit(rows) / 2
    for name, value in statistics.items():
        # A spreadsheet takes its summaries from the values before they are rounded.
        gain = {"mean": 2.5 / n**0.5, "sum": 2.5 * n**0.5}.get(name, 1)
        tolerance = shown + gain * rounding + 5e-6 * abs(value)
        for row in np.flatnonzero((abs(rows - value) <= tolerance).all(1)):
            yield name, int(row), value, tolerance[row]


def _last_digit(values: np.ndarray) -> np.ndarray:
    """The unit of each value's last decimal place, from 1 down."""
    return 0.1 ** np.sum([values.round(places) != values for places in range(15)], 0)


def copies(x: np.ndarray) -> np.ndarray:
    """The places of the rows that repeat an earlier one; none if coarse values can explain that.

    Rows that are equal by chance have neighbours, which share half of their values or differ by a few steps. They
    also recur unevenly, and not all by one factor.
    """
    none = np.zeros(0, int)
    if not x.size or len(pd.unique(x[:, 0])) > (1 - COPIED_SHARE) * len(x):
        return none
    first, _, counts = _groups(x)
    distinct, copied = x[first], counts > 1
    if copied.sum() < COPIED_ROWS or len(first) > (1 - COPIED_SHARE) * len(x):
        return none
    gaps = np.diff(np.sort(distinct, 0), axis=0)
    coarser = np.floor(distinct / (8 * np.where(gaps > 0, gaps, np.inf).min(0)))
    views = [view for view in (coarser, distinct[:, ::2], distinct[:, 1::2]) if view.size]
    lonely = all((sizes[group[copied]] > 1).mean() < 0.25 for _, group, sizes in map(_groups, views))
    even = counts[copied].var() < counts[copied].mean()
    tiled = len(counts) >= TILED_ROWS and np.gcd.reduce(counts) > 1
    return np.delete(np.arange(len(x)), first) if tiled or (lonely and even) else none


def _groups(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of equal rows: the first of each group, each row's group, and the groups' sizes. Bytes sort faster than rows."""
    rows = np.ascontiguousarray(x + 0.0).view(f"V{8 * x.shape[1]}")[:, 0]
    return np.unique(rows, return_index=True, return_inverse=True, return_counts=True)[1:]


def refuse_copies(x: np.ndarray, columns: Sequence[Hashable], where: str) -> None:
    if len(found := copies(x)):
        first = (x == x[found[0]]).all(1).argmax()
        raise ValueError(
            f"{where} has {len(found)} of {len(x)} rows that are copies of others in column {listing(columns, 3)}, "
            f"such as row {found[0] + 1} of row {first + 1}. Each would count as new evidence. Delete the duplicates."
        )
