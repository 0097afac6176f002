"""Rows that are copies of others, and so no new evidence."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from ..tables import listing

# Thresholds: fewer copies can be a sensor's limits, and add next to no evidence.
COPIED_ROWS, COPIED_SHARE = 10, 0.02
# A threshold: so many distinct rows all recur an even number of times with a chance under 1e-7.
TILED_ROWS = 25
NEAR_STEPS = 4  # a threshold, in steps of the grid that a column's values lie on
PROBES = 40  # a budget: rows whose neighbours are looked for
OVERRIDE = "If they are separate measurements, pass allow_duplicates=True."


def copies(x: np.ndarray) -> np.ndarray:
    """The places of the rows that repeat an earlier one; none if coarse values can explain that.

    Rows that are equal by chance have neighbours. They also recur unevenly, in no order, and not all by one factor.
    """
    none = np.zeros(0, int)
    if not x.size or len(pd.unique(x[:, 0])) > (1 - COPIED_SHARE) * len(x):
        return none
    first, group, counts = _groups(x)
    found, copied = np.delete(np.arange(len(x)), first), counts > 1
    if len(found) < max(COPIED_ROWS, COPIED_SHARE * len(x)):
        return none
    originals = first[group[found]]
    follows = (np.diff(found) == 1) & (np.diff(originals) == 1)
    pasted = np.convolve(follows, np.ones(COPIED_ROWS - 1)).max() == COPIED_ROWS - 1
    tiled = len(counts) >= TILED_ROWS and np.gcd.reduce(counts) > 1
    even = copied.sum() >= COPIED_ROWS and counts[copied].var() < counts[copied].mean()
    held = len(counts) >= TILED_ROWS and (group[found] == group[found - 1]).mean() > 0.9
    return found if pasted or tiled or ((even or held) and _lonely(x[first], copied)) else none


def _lonely(distinct: np.ndarray, which: np.ndarray) -> bool:
    """Whether few of these rows have a neighbour, which shares half of their values or differs by a few steps."""
    gaps = np.diff(np.sort(distinct, 0), axis=0)
    steps, probes = np.where(gaps > 0, gaps, np.inf).min(0), distinct[which]

    def has_neighbour(row: np.ndarray) -> bool:
        apart = abs(distinct - row)
        near = ((apart == 0).mean(1) >= 0.5) | (apart <= NEAR_STEPS * steps).all(1)
        return bool(near.sum() > 1)  # the row itself is one

    return bool(np.mean([has_neighbour(row) for row in probes[:: 1 + len(probes) // PROBES]]) < 0.25)


def _groups(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of equal rows: the first of each group, each row's group, and the groups' sizes. Bytes sort faster than rows."""
    rows = np.ascontiguousarray(x + 0.0).view(f"V{8 * x.shape[1]}")[:, 0]
    return np.unique(rows, return_index=True, return_inverse=True, return_counts=True)[1:]


def refuse_copies(x: np.ndarray, columns: Sequence[Hashable], where: str) -> None:
    if len(found := copies(x)):
        first = (x == x[found[0]]).all(1).argmax()
        raise ValueError(
            f"{where} has {len(found)} of {len(x)} rows that are copies of others in column {listing(columns, 3)}, "
            f"such as row {found[0] + 1} of row {first + 1}. Each would count as new evidence. Delete the duplicates. "
            + OVERRIDE
        )
