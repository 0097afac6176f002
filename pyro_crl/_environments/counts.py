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
    if x.shape[1] < LEAST_COLUMNS or _faults(x).any():
        return False
    seen = pd.DataFrame(x[:, (x > 0).any(0)])
    return bool(
        seen.eq(0).any().mean() >= SHARE_WITH_ZEROS
        and (seen.var() / seen.mean()).median() > LEAST_FANO_FACTOR
    )


def totals(
    tables: Mapping[str, Matrix | np.ndarray], columns: Sequence[Hashable], insist: bool
) -> list[np.ndarray] | None:
    """Each row's, for tables by what errors call them. None if a value is no count, unless one may ``insist``."""
    found = for_each(list(tables.values()), partial(_totals, columns, insist), list(tables))
    return None if any(each is None for each in found) else found


def _totals(
    columns: Sequence[Hashable], insist: bool, values: Matrix | np.ndarray, where: str
) -> np.ndarray | None:
    sums = []
    for rows in parts(values):
        if (faults := _faults(x := values[rows])).any():
            if not insist:
                return None
            row, column = np.argwhere(faults)[0]
            raise ValueError(
                f"{where} has values that are negative or not whole, such as {x[row, column]:g} in column "
                f"{columns[column]!r}. Pass raw counts, as with layer=; leave it out; or pass counts=False."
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
