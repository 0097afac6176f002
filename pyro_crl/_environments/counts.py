"""Whether the values are counts, and each row's size."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from .matrices import Matrix, parts
from .shards import for_each
from .tables import listing

LEAST_COLUMNS = 10  # a threshold: fewer are taken for counts only on the user's word
GLANCED_ROWS, GLANCED_VALUES = 2000, 1 << 22  # budgets: enough to tell counts from other whole numbers
# Thresholds. Counts reach 0 in some columns, as a sensor's readings do not, and vary at least as much as Poisson
# counts do, as ratings and flags do not.
SHARE_WITH_ZEROS, LEAST_FANO_FACTOR = 0.1, 0.95
# Thresholds: the most rows of a table of counts that may hold fractions, as a row of means does, and their share.
STRAY_ROWS, STRAY_SHARE = 8, 0.1


def check_counts(
    counts: object, size_column: Hashable, noise: object, has_control: bool
) -> bool | Literal["auto"]:
    """What the other arguments leave of ``counts``."""
    if not isinstance(counts, bool) and counts != "auto":
        raise ValueError(f"counts={counts!r} is unknown. Pass 'auto', True or False.")
    if size_column is not None and counts is False:
        raise ValueError(
            "size_column= is for counts, and counts=False. Leave out one, or pass the size as a covariate."
        )
    if counts is not True and size_column is None:
        return "auto" if counts == "auto" and noise is not False and has_control else False
    if noise is False:
        raise ValueError("Counts always have noise, and noise=False. Leave that out.")
    if not has_control:
        raise ValueError("Counts need a control. Name it with observational=.")
    return True


def glanced(tables: Sequence[Matrix | np.ndarray]) -> np.ndarray:
    """Evenly spaced rows of all."""
    count = max(20, min(GLANCED_ROWS, GLANCED_VALUES // max(tables[0].shape[1], 1)))
    step = 1 + sum(map(len, tables)) // count
    return np.concatenate([x[::step] for x in tables]).astype(float)


def look_like_counts(x: np.ndarray) -> bool:
    """Whether most columns hold counts. A few columns or rows of other values do not make the rest continuous."""
    faults = _faults(x)
    other = faults.mean(0) > STRAY_SHARE
    stray = faults[:, ~other].any(1)
    if (~other).sum() < LEAST_COLUMNS or stray.mean() > STRAY_SHARE:
        return False
    x = x[~stray]
    seen = pd.DataFrame(x[:, ~other & (x > 0).any(0)])
    return bool(
        seen.shape[1] > other.sum()
        and seen.eq(0).any().mean() >= SHARE_WITH_ZEROS
        and (seen.var() / seen.mean()).median() > LEAST_FANO_FACTOR
    )


def summary_columns(x: np.ndarray) -> np.ndarray:
    """A mask of the columns that hold each row's total of the other counts, or the number of those that are not 0."""

    def equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray((a == b).all(0) & (a > 0).all(0))

    x = np.nan_to_num(x[~_faults(x).any(1)])
    if not len(x):
        return np.zeros(x.shape[1], bool)
    largest = x[:, [x.sum(0).argmax()]]
    total = equal(x, largest)  # it may be there twice, under the names that two programs give it
    others = (x > 0).sum(1, keepdims=True) - 1
    detected = equal(x, others - total.sum())
    if equal(largest, x[:, ~total & ~detected].sum(1, keepdims=True)).all():
        return np.asarray(total | detected)
    return equal(x, others)


def totals(tables: Mapping[str, Matrix | np.ndarray], columns: Sequence[Hashable]) -> list[np.ndarray]:
    """Each row's total count, for tables that are keyed by what errors call them. Other values are refused."""
    return for_each(list(tables.values()), partial(_totals, columns), list(tables))


def _totals(columns: Sequence[Hashable], values: Matrix | np.ndarray, where: str) -> np.ndarray:
    sums, tolerated = [], min(STRAY_ROWS, STRAY_SHARE * len(values))
    for rows in parts(values):
        faults = _faults(x := values[rows])
        tolerated -= faults.any(1).sum()
        if faults.any() and (tolerated < 0 or x[faults].min() < 0 or np.isinf(x[faults]).any()):
            found = np.flatnonzero(faults.any(0)).tolist()
            example = x[faults[:, found[0]].argmax(), found[0]]
            raise ValueError(
                f"{where} has values that are negative or not whole, such as {example:g} in column "
                f"{listing(columns[j] for j in found)}, which can't be fitted as counts. Leave out such a column, or "
                "name it in covariates=; pass raw counts, as with layer=; or pass counts=False to fit all columns as "
                "continuous."
            )
        sums.append(np.nansum(x, 1, dtype=float))
    return np.concatenate(sums)


def refuse_empty(sums: np.ndarray, index: pd.Index, where: str) -> None:
    if len(empty := index[sums == 0]):
        raise ValueError(
            f"{where} has rows whose counts are all zero or missing: {listing(empty)}. They measure nothing; drop them."
        )


def _faults(x: np.ndarray) -> np.ndarray:
    return x < 0 if x.dtype.kind in "biu" else (x < 0) | (x > np.floor(x)) | np.isinf(x)
