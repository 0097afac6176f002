"""Sparse matrices and AnnData, which may be huge. They are not copied, and are made dense a few rows at a time."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse

from .tables import is_annotated, listing, pick, refuse_infinite, refuse_width

VALUES_AT_ONCE = 1 << 21  # bounds the memory of the rows that are dense at one time


@dataclass(frozen=True)
class Matrix:
    """Some rows and columns of a matrix. Indexing it by rows gives an array.

    Attributes:
        places: of the columns, by their names.
        obs: the rows' index and their annotations.
    """

    whole: Any
    rows: np.ndarray
    places: pd.Series
    obs: pd.DataFrame

    @classmethod
    def of(cls, table: Any, where: str, layer: str | None) -> Self:
        if not is_annotated(table):
            count, width = table.shape
            return cls(
                by_rows(table), np.arange(count), pd.Series(range(width)), pd.DataFrame(index=range(count))
            )
        if layer is not None and layer not in table.layers:
            names = listing(name for name in table.layers if name is not None)
            raise ValueError(
                f"{where} has no layer {layer!r}; it has {names or 'none'}. Name one, or leave layer= out."
            )
        whole = table.X if layer is None else table.layers[layer]
        if whole is None:
            raise ValueError(f"{where} has no .X. Name the layer to fit with layer=.")
        whole = whole if is_lazy(whole) else by_rows(whole)
        obs = table.obs if isinstance(table.obs, pd.DataFrame) else table.obs.to_memory()  # as from read_lazy
        return cls(whole, np.arange(table.n_obs), pd.Series(range(table.n_vars), table.var_names), obs)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        part = self.whole[self.rows[rows]]
        part = by_rows(part.compute()) if is_lazy(part) else part
        if len(self.places) < part.shape[1] or not self.places.is_monotonic_increasing:
            part = part[:, self.places.to_numpy()]
        return np.asarray(part.toarray() if scipy.sparse.issparse(part) else part)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.places)

    @property
    def columns(self) -> pd.Index:
        return self.places.index

    @property
    def index(self) -> pd.Index:
        return self.obs.index

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, rows=self.rows[rows], obs=self.obs.iloc[rows])

    def pick(self, names: Sequence[Hashable], where: str, remedy: str) -> Self:
        if len(twice := self.columns[self.columns.duplicated()].intersection(pd.Index(names))):
            raise ValueError(
                f"{where} has different columns that share the name {twice[0]!r}. Rename them, as with "
                "var_names_make_unique()."
            )
        return replace(self, places=pick(self.places.to_frame().T, names, where, remedy).iloc[0])

    def without(self, dropped: np.ndarray) -> Self:
        """Without the columns of this mask."""
        return replace(self, places=self.places[~dropped])

    def named(self, names: pd.Index) -> Self:
        return replace(self, places=self.places.set_axis(names))

    def check(self, where: str) -> None:
        if self.whole.dtype.kind not in "biuf":
            raise ValueError(
                f"{where} holds values of the type {self.whole.dtype}. Convert them to real numbers."
            )
        for rows in parts(self):
            refuse_infinite(self[rows], self.columns, where)

    def to_frame(self, where: str) -> pd.DataFrame:
        refuse_width(len(self.places), where)
        return pd.DataFrame(self[:], self.index, self.columns, copy=False)


def is_matrix(table: Any) -> bool:
    return is_annotated(table) or _is_on_disk(table) or (scipy.sparse.issparse(table) and table.ndim == 2)


def is_lazy(whole: Any) -> bool:
    """Whether this is a Dask array, without importing that optional package."""
    return hasattr(whole, "to_delayed")


def _is_on_disk(whole: Any) -> bool:
    """Whether this is one of anndata's sparse datasets, without importing that optional package."""
    return hasattr(type(whole), "to_memory") and hasattr(type(whole), "format")


def by_rows(whole: Any) -> Any:
    """The matrix in memory, with each row in one place."""
    whole = whole.to_memory() if _is_on_disk(whole) else whole
    return whole.tocsr() if scipy.sparse.issparse(whole) else np.asarray(whole)


def parts(values: Matrix | np.ndarray) -> Iterator[slice]:
    """Of the rows, each few enough to be made dense."""
    step = max(1, VALUES_AT_ONCE // max(values.shape[1], 1))
    return (slice(start, start + step) for start in range(0, max(len(values), 1), step))
