"""One table of rows: from whatever the user holds to finite numbers."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from pandas.api.types import is_complex_dtype, is_numeric_dtype

from .records import Columns

MAX_COLUMNS = 5000
LABELS = 100  # further columns that a table may have before its labels are known and dropped
GLANCE = 1000  # evenly spaced rows, on which the checks for clocks and for flat environments run
HUGE = 1e100  # the squares of larger values, summed, can overflow


def listing(names: Iterable[Hashable], most: int = 8) -> str:
    """Names for an error message."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def glance(x: np.ndarray) -> np.ndarray:
    return x[:: max(1, len(x) // GLANCE)]


def plain_name(name: Any) -> Hashable:
    """A name as built-in values, which a saved posterior can hold."""
    if isinstance(name, np.number | np.str_ | np.bool_):
        name = name.item()
    if isinstance(name, tuple):
        return tuple(plain_name(part) for part in name)
    if not isinstance(name, str | int | float) or name != name:
        raise ValueError(
            f"The name {name!r} is not text, a number or a tuple of those. Rename it with str()."
        )
    return name


def is_annotated(table: Any) -> bool:
    """Whether this is an AnnData, without importing that optional package."""
    return all(hasattr(type(table), name) for name in ("obs", "var_names", "to_df"))


def refuse_width(count: int, where: str, spare: int = 0) -> None:
    if count > MAX_COLUMNS + spare:
        raise ValueError(
            f"{where} has {count:,} columns. Choose at most {MAX_COLUMNS:,} with columns=, such as the most variable."
        )


def as_frame(table: Any, where: str, wanted: Sequence[Hashable] | None = None) -> pd.DataFrame:
    """A DataFrame, AnnData, array, sparse matrix, tensor or nested list as a DataFrame. ``where`` names it in errors.

    An AnnData or a sparse matrix may be huge, so only its ``wanted`` columns are made dense.
    """
    if is_annotated(table):
        table = _annotated(table, where, wanted)
    if scipy.sparse.issparse(table) and table.ndim == 2:
        places = pd.RangeIndex(table.shape[1])
        if wanted is not None:
            places = pick(pd.DataFrame(columns=places), wanted, where, "Use positions.").columns
        refuse_width(len(places), where, LABELS)
        table = pd.DataFrame(table.tocsr()[:, places.to_numpy()].toarray(), columns=places)
    if isinstance(table, torch.Tensor):
        table = table.detach().cpu()
        table = (table.double() if table.is_floating_point() else table).numpy()
    if hasattr(table, "to_pandas"):  # Arrow and Polars tables, whose column names an array would lose
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame):
        try:
            array = np.asanyarray(table)
        except ValueError as error:
            raise ValueError(f"{where} has rows of unequal length. Pass a (rows, columns) table.") from error
        if array.ndim != 2:
            raise ValueError(f"{where} has the shape {array.shape}. Pass a dense (rows, columns) table.")
        table = pd.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False), copy=False)
    if wanted is None:
        refuse_width(table.shape[1], where, LABELS)
    repeats = table.columns.duplicated() & (wanted is None or table.columns.to_flat_index().isin(wanted))
    # Columns that repeat both the name and the values say nothing new.
    for name in table.columns[repeats].unique():
        twins = table.loc[:, table.columns.isin([name])]
        if not all(twins.iloc[:, 0].equals(twins.iloc[:, i]) for i in range(1, twins.shape[1])):
            raise ValueError(f"{where} has different columns that share the name {name!r}. Rename them.")
    return table.loc[:, ~repeats] if repeats.any() else table


def _annotated(table: Any, where: str, wanted: Sequence[Hashable] | None) -> pd.DataFrame:
    if wanted is not None:
        pick(pd.DataFrame(columns=table.var_names), wanted, where, "Use names from its .var_names.")
        if table.isbacked and table.is_view:  # anndata has no view of such a view
            table = table.to_memory()
        table = table[:, table.var_names.isin(wanted)]
    refuse_width(table.n_vars, where)
    if table.X is None:
        raise ValueError(f"{where} has no .X. Assign the layer to fit to it.")
    return table.to_memory().to_df() if table.isbacked else table.to_df()


def column_names(table: Any, frame: pd.DataFrame, env_column: Hashable) -> Iterable[Hashable]:
    """Of the table behind a frame. A sparse matrix has more than were made dense, and only their places name them."""
    if scipy.sparse.issparse(table):
        return [place for place in range(table.shape[1]) if place != env_column]
    return frame.columns


def pick(frame: pd.DataFrame, names: Sequence[Hashable], where: str, remedy: str) -> pd.DataFrame:
    """The named columns, in that order."""
    places = {name: place for place, name in enumerate(frame.columns)}
    if missing := [name for name in names if name not in places]:
        raise ValueError(f"{where} has no column {listing(missing)}; it has {listing(places)}. {remedy}")
    return frame.iloc[:, [places[name] for name in names]]


def as_numbers(frame: pd.DataFrame, where: str) -> np.ndarray:
    """A finite float64 copy of the table."""
    frame = frame.infer_objects()
    for place, dtype in enumerate(frame.dtypes):
        kind = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
        if len(frame) and (not is_numeric_dtype(kind) or is_complex_dtype(kind)):
            _refuse_text(frame.iloc[:, place], where)
    values = frame.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
    refuse_missing(pd.Series(np.isnan(values).sum(0), frame.columns), f"{where} has")
    problems = {
        "infinite": np.isinf(values),
        f"huge (over {HUGE})": (values > HUGE) | (values < -HUGE),
    }
    for what, found in problems.items():
        if found.any():
            _refuse_values(pd.Series(found.sum(0), frame.columns), f"{where} has {what}")
    return values


def refuse_missing(counts: pd.Series, subject: str) -> None:
    if counts.any():
        _refuse_values(counts, f"{subject} missing (NaN)")


def _refuse_values(counts: pd.Series, what: str, most: int = 8) -> None:
    counts = counts[counts > 0]
    shown = ", ".join(f"{k} in column {name!r}" for name, k in counts.iloc[:most].items())
    rest = f", and {counts.iloc[most:].sum()} in {len(counts) - most} more columns" * (len(counts) > most)
    raise ValueError(f"{what} values: {shown}{rest}. Drop those rows, or leave the column out with columns=.")


def _refuse_text(column: pd.Series, where: str) -> None:
    cells = column.dropna()
    odd = cells[pd.to_numeric(cells.astype(str), errors="coerce").isna()]
    example = f", such as {(odd if len(odd) else cells).iloc[0]!r}" if len(cells) else ""
    raise ValueError(
        f"{where} has values in column {column.name!r} that are not real numbers{example}. "
        "Convert them to numbers, or leave the column out with columns=."
    )


def new_rows(table: Any, columns: Columns) -> np.ndarray:
    """The fitted columns of new rows.

    A DataFrame or an AnnData is matched by name. An array holds either the fitted columns, or all that were given.
    """
    if isinstance(table, pd.DataFrame) or hasattr(table, "to_pandas") or is_annotated(table):
        frame = as_frame(table, "x", columns.fitted)
        return as_numbers(pick(frame, columns.fitted, "x", "Pass the columns that were fitted."), "x")
    reordered = columns.given != columns.fitted and len(columns.given) == len(columns.fitted)
    if reordered and columns.given != tuple(range(len(columns.given))):
        raise ValueError(
            f"x has no column names, so it could hold {listing(columns.given)}, as given, or "
            f"{listing(columns.fitted)}, as fitted. Pass a DataFrame."
        )
    table = table if scipy.sparse.issparse(table) else as_frame(table, "x", ())
    names = next((names for names in (columns.given, columns.fitted) if len(names) == table.shape[-1]), None)
    if names is None:
        raise ValueError(f"x has {table.shape[-1]} columns. Pass the fitted ones: {listing(columns.fitted)}.")
    where = {name: place for place, name in enumerate(names)}
    places = [where[name] for name in columns.fitted]
    frame = as_frame(table, "x", places)[places]
    return as_numbers(frame.set_axis(pd.Index(columns.fitted, tupleize_cols=False), axis=1), "x")
