"""The checked form of the user's data."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from .covariates import Covariate, sizes_of
from .matrices import Matrix, parts


@dataclass(frozen=True)
class Columns:
    """Which columns a fit uses, and how to find them in new rows.

    Attributes:
        fitted: the names of the fitted columns, in order. An array's columns are named 0, 1, ….
        given: the names of all the columns that the observational environment came with, or else the first.
        typical_total: of a row's counts; None if the values are continuous.
        typical_size: of the values in ``size_column``.
    """

    fitted: tuple[Hashable, ...]
    given: tuple[Hashable, ...]
    layer: str | None = None
    covariates: tuple[Covariate, ...] = ()
    typical_total: float | None = None
    size_column: Hashable = None
    typical_size: float | None = None

    @property
    def counts(self) -> bool:
        return self.typical_total is not None

    @property
    def beside(self) -> list[Hashable]:
        """The names of the covariates and of the size."""
        names = [covariate.name for covariate in self.covariates]
        return list(dict.fromkeys(names if self.size_column is None else [*names, self.size_column]))

    def known(self, beside: pd.DataFrame, totals: np.ndarray | None) -> np.ndarray:
        """(rows, c + 1): the covariates, and the log of the size, on the scale of the totals.

        A covariate that is not given is average, and a size is the total.
        """
        covariates = [
            each.encode(beside[each.name])
            if each.name in beside
            else np.zeros((len(beside), len(each.means)))
            for each in self.covariates
        ]
        sizes = np.ones(len(beside)) if totals is None else totals
        if self.size_column is not None and self.size_column in beside:
            sizes = sizes_of(beside[self.size_column]) * self.typical_total / self.typical_size
        return np.column_stack([*covariates, np.log(sizes)])


@dataclass(frozen=True)
class Measured:
    """Some rows: their (rows, d) values, where NaN is missing, and what :meth:`Columns.known` gives for them."""

    values: np.ndarray | Matrix
    known: np.ndarray

    def __len__(self) -> int:
        return len(self.known)

    def __getitem__(self, rows: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.values[rows], float), self.known[rows]

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A few at a time."""
        return (self[rows] for rows in parts(self.values))


@dataclass(frozen=True)
class Environments:
    """Tables with the same columns, in the order that the user gave them.

    Attributes:
        controls: the positions in ``names`` of those without an intervention.
        order: puts the rows of all environments, once joined, back in the order of the input.
        left_out: the groups of a long table that had too few rows.
        replicates: a number for each row, which those that share an error have in common. Empty if none are named.
    """

    names: tuple[Hashable, ...]
    controls: tuple[int, ...]
    columns: Columns
    values: tuple[np.ndarray | Matrix, ...]
    known: tuple[np.ndarray, ...]
    indices: tuple[pd.Index, ...]
    order: np.ndarray
    left_out: tuple[Hashable, ...] = ()
    replicates: tuple[np.ndarray, ...] = ()

    @property
    def observational(self) -> int | None:
        """The control that the latents are measured from."""
        return self.controls[0] if self.controls else None

    def measured(self, environment: int) -> Measured:
        return Measured(self.values[environment], self.known[environment])

    def without(self, masks: Sequence[np.ndarray]) -> Self:
        """With the values and the covariates of the other rows. The indices and the order stay those of all rows."""
        values, known = list(self.values), list(self.known)
        for e, mask in enumerate(masks):
            if mask.any():
                x, kept = values[e], np.flatnonzero(~mask)
                values[e], known[e] = x.take(kept) if isinstance(x, Matrix) else x[kept], known[e][kept]
        replicates = tuple(each[~mask] for each, mask in zip(self.replicates, masks, strict=False))
        return replace(self, values=tuple(values), known=tuple(known), replicates=replicates)
