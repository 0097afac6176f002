"""Rows that are shown to a finished fit."""

from typing import Any

import numpy as np
import pandas as pd

from . import counts
from .matrices import Matrix
from .records import Columns, Measured
from .sheets import as_sheet, beside, select
from .tables import as_numbers, is_annotated, listing


def new_rows(table: Any, columns: Columns) -> Measured:
    """A DataFrame or an AnnData is matched by name. An array holds the fitted columns, or all that were given."""
    named = isinstance(table, pd.DataFrame) or hasattr(table, "to_pandas") or is_annotated(table)
    layer = columns.layer if is_annotated(table) else None
    sheet = as_sheet(table, "x", [*columns.fitted, *columns.beside] if named else (), layer)
    names = columns.beside
    if not named:
        given = pd.Index(_names_of_array(sheet.shape[1], columns), tupleize_cols=False)
        names = [name for name in names if name in given]
        sheet = sheet.named(given) if isinstance(sheet, Matrix) else sheet.set_axis(given, axis=1)
    known = beside(sheet, names, "x")
    sheet = select(sheet, columns.fitted, "x", "Pass the columns that were fitted.")
    values: Matrix | np.ndarray = sheet if isinstance(sheet, Matrix) else as_numbers(sheet, "x")
    if isinstance(values, Matrix):
        values.check("x")
    found = counts.totals({"x": values}, columns.fitted) if columns.counts else None
    if found:
        counts.refuse_empty(found[0], sheet.index, "x")
    return Measured(values, columns.known(known, found[0] if found else None))


def _names_of_array(width: int, columns: Columns) -> tuple[Any, ...]:
    reordered = columns.given != columns.fitted and len(columns.given) == len(columns.fitted)
    if reordered and columns.given != tuple(range(len(columns.given))):
        raise ValueError(
            f"x has no column names, so it could hold {listing(columns.given)}, as given, or "
            f"{listing(columns.fitted)}, as fitted. Pass a DataFrame."
        )
    names = next((names for names in (columns.given, columns.fitted) if len(names) == width), None)
    if names is None:
        raise ValueError(f"x has {width} columns. Pass the fitted ones: {listing(columns.fitted)}.")
    return names
