"""One table of rows: from whatever the user holds to finite numbers."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_complex_dtype, is_numeric_dtype

from .records import Columns

MAX_COLUMNS = 5000
HUGE = 1e100  # the squares of larger values, summed, can overflow


def listing(names: Iterable[Hashable], most: int = 8) -> str:
    """Names for an error message."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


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


def refuse_width(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(
            f"{where} has {count:,} columns. Choose at most {MAX_COLUMNS:,} with columns=, such as the most variable."
        )


def as_frame(table: Any, where: str, wanted: Sequence[Hashable] | None = None) -> pd.DataFrame:
    """A DataFrame, AnnData, array, tensor or nested list as a DataFrame. ``where`` names it in errors.

    An AnnData may be sparse and huge, so only its ``wanted`` columns are made dense.
    """
    if is_annotated(table):
        if wanted is not None:
            pick(pd.DataFrame(columns=table.var_names), wanted, where, "Use names from its .var_names.")
            table = table[:, table.var_names.isin(wanted)]
        refuse_width(table.n_vars, where)
        if table.X is None:
            raise ValueError(f"{where} has no .X. Assign the layer to fit to it.")
        table = table.to_memory().to_df() if table.isbacked else table.to_df()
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
    if table.columns.has_duplicates:
        repeated = table.columns[table.columns.duplicated()].unique()
        # Columns that repeat both the name and the values say nothing new.
        for name in repeated:
            twins = table.loc[:, table.columns.isin([name])]
            if not all(twins.iloc[:, 0].equals(twins.iloc[:, i]) for i in range(1, twins.shape[1])):
                raise ValueError(f"{where} has different columns that share the name {name!r}. Rename them.")
        table = table.loc[:, ~table.columns.duplicated()]
    return table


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
    head = column.head(10_000).dropna()
    odd = head[pd.to_numeric(head.astype(str), errors="coerce").isna()]
    example = f", such as {(odd if len(odd) else head).iloc[0]!r}" if len(head) else ""
    raise ValueError(
        f"{where} has values in column {column.name!r} that are not real numbers{example}. "
        "Convert them to numbers, or leave the column out with columns=."
    )


def new_rows(table: Any, columns: Columns) -> np.ndarray:
    """The fitted columns of new rows.

    A DataFrame or an AnnData is matched by name. An array holds either the fitted columns, or all that were given.
    """
    frame = as_frame(table, "x", columns.fitted)
    if not (isinstance(table, pd.DataFrame) or hasattr(table, "to_pandas") or is_annotated(table)):
        reordered = columns.given != columns.fitted and len(columns.given) == len(columns.fitted)
        if reordered and columns.given != tuple(range(len(columns.given))):
            raise ValueError(
                f"x has no column names, so it could hold {listing(columns.given)}, as given, or "
                f"{listing(columns.fitted)}, as fitted. Pass a DataFrame."
            )
        names = next(
            (names for names in (columns.given, columns.fitted) if len(names) == frame.shape[1]), None
        )
        if names is None:
            raise ValueError(
                f"x has {frame.shape[1]} columns. Pass the fitted ones: {listing(columns.fitted)}."
            )
        frame = frame.set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    return as_numbers(pick(frame, columns.fitted, "x", "Pass the columns that were fitted."), "x")
