"""The checked form of the user's data."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Columns:
    """Which columns a fit uses, and how to find them in new rows.

    Attributes:
        fitted: the names of the fitted columns, in order. An array's columns are named 0, 1, ….
        given: the names of all the columns that the observational environment came with, or else the first.
    """

    fitted: tuple[Hashable, ...]
    given: tuple[Hashable, ...]


@dataclass(frozen=True)
class Environments:
    """Finite float64 tables with the same columns, in the order that the user gave them.

    ``order`` puts the rows of all environments, once joined, back in the order of the input.
    """

    names: tuple[Hashable, ...]
    observational: int | None  # a position in ``names``
    columns: Columns
    values: tuple[np.ndarray, ...]
    indices: tuple[pd.Index, ...]
    order: np.ndarray
