"""Rows of a screen that would outweigh the rest of their environment, as a sum of the others does."""

from functools import partial

import numpy as np

from ..._environments.matrices import parts
from ..._environments.records import Environments
from ..._environments.shards import Values, for_each

# A threshold: a row is wild if its weight is so many times this quantile of its environment's.
FENCE, BULK = 10.0, 0.95


def wild_rows(data: Environments) -> list[np.ndarray]:
    """A mask for each environment.

    A row's weight is its total count or, in continuous columns, its squared distance from the environment's mean. The
    sum of m rows has at least about m times the weight of one.
    """
    weights = for_each(data.values, partial(_weights, data.columns.counts))
    return [each > FENCE * np.quantile(each, BULK, method="lower") for each in weights]


def _weights(counts: bool, values: Values) -> np.ndarray:
    if counts:
        return np.concatenate([np.nansum(values[rows], 1, dtype=float) for rows in parts(values)])
    seen = np.sum([(~np.isnan(values[rows])).sum(0) for rows in parts(values)], 0).clip(min=1)
    mean = np.sum([np.nansum(values[rows], 0, dtype=float) for rows in parts(values)], 0) / seen
    spread = np.sum([np.nansum(abs(values[rows] - mean), 0) for rows in parts(values)], 0) / seen
    # Absolute distances are added, so that one value in a column that seldom varies does not make its row wild.
    unit = np.where(spread > 0, spread, 1)
    return np.concatenate([np.nansum(abs(values[rows] - mean) / unit, 1) for rows in parts(values)]) ** 2
