"""One table of rows: from whatever the user holds to numbers."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_complex_dtype, is_numeric_dtype

MAX_COLUMNS, MAX_COUNTED = 5000, 100_000  # budgets. Only counts may stay sparse
# A budget: evenly spaced rows, on which the checks for clocks and for flat environments run.
GLANCED_ROWS = 1000
HUGE = 1e100  # the squares of larger values, summed, can overflow


def listing(names: Iterable[Hashable], most: int = 8) -> str:
    """Names for an error message."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def glance(x: np.ndarray) -> np.ndarray:
    return x[:: max(1, len(x) // GLANCED_ROWS)]


def bridged(x: np.ndarray) -> np.ndarray:
    """For the checks alone: the rows that have a value, with each gap bridged along its column.

    A column without any value gets arbitrary ones, so that it is not taken for a constant.
    """
    if not (missing := np.isnan(x)).any():
        return x
    whole = pd.DataFrame(x[~missing.all(1)]).interpolate(limit_direction="both").to_numpy()
    return np.where(np.isnan(whole), np.random.default_rng(len(x)).normal(size=whole.shape), whole)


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


def refuse_width(count: int, where: str, most: int = MAX_COLUMNS) -> None:
    if count > most:
        raise ValueError(
            f"{where} has {count:,} columns. Choose at most {MAX_COLUMNS:,} with columns=, such as the most variable; "
            f"or pass raw counts, of which there may be {MAX_COUNTED:,}."
        )


def as_frame(table: Any, where: str, wanted: Sequence[Hashable] | None = None) -> pd.DataFrame:
    """A DataFrame, array, tensor or nested list as a DataFrame. ``where`` names it in errors."""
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
            raise ValueError(
                f"{where} has the shape {array.shape}. Pass a dense (rows, columns) table, or for a fit of images an "
                "array of them."
            )
        table = pd.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False), copy=False)
    if wanted is None:
        refuse_width(table.shape[1], where, MAX_COUNTED)
    repeats = table.columns.duplicated() & (wanted is None or table.columns.to_flat_index().isin(wanted))
    # Columns that repeat both the name and the values say nothing new.
    for name in table.columns[repeats].unique():
        twins = table.loc[:, table.columns.isin([name])]
        if not all(twins.iloc[:, 0].equals(twins.iloc[:, i]) for i in range(1, twins.shape[1])):
            raise ValueError(f"{where} has different columns that share the name {name!r}. Rename them.")
    return table.loc[:, ~repeats] if repeats.any() else table


def pick(frame: pd.DataFrame, names: Sequence[Hashable], where: str, remedy: str) -> pd.DataFrame:
    """The named columns, in that order."""
    places = {name: place for place, name in enumerate(frame.columns)}
    if missing := [name for name in names if name not in places]:
        raise ValueError(f"{where} has no column {listing(missing)}; it has {listing(places)}. {remedy}")
    return frame.iloc[:, [places[name] for name in names]]


def as_numbers(frame: pd.DataFrame, where: str) -> np.ndarray:
    """A float64 copy of the table, with NaN for a missing value."""
    frame = frame.infer_objects()
    for place, dtype in enumerate(frame.dtypes):
        kind = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
        if len(frame) and (not is_numeric_dtype(kind) or is_complex_dtype(kind)):
            _refuse_text(frame.iloc[:, place], where)
    values = frame.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
    refuse_infinite(values, frame.columns, where)
    return values


def refuse_infinite(values: np.ndarray, columns: pd.Index, where: str) -> None:
    problems = {
        "infinite": np.isinf(values),
        f"huge (over {HUGE})": np.abs(values) > np.float64(HUGE),
    }
    for what, found in problems.items():
        if found.any():
            _refuse_values(pd.Series(found.sum(0), columns), f"{where} has {what}")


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
