"""A table as it is held until its columns are chosen: a DataFrame, or a matrix that stays as it came."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import pandas as pd

from .matrices import Matrix, is_matrix
from .tables import as_frame, listing, pick

Sheet: TypeAlias = pd.DataFrame | Matrix


def as_sheet(table: Any, where: str, wanted: Sequence[Hashable] | None, layer: str | None) -> Sheet:
    if layer is not None and not hasattr(table, "layers"):
        raise ValueError(
            f"layer={layer!r} is for an AnnData, and {where} is a {type(table).__name__}. Leave it out."
        )
    return Matrix.of(table, where, layer) if is_matrix(table) else as_frame(table, where, wanted)


def select(sheet: Sheet, names: Sequence[Hashable], where: str, remedy: str) -> Sheet:
    if list(names) == sheet.columns.tolist() and sheet.columns.is_unique:
        return sheet
    return (
        sheet.pick(names, where, remedy) if isinstance(sheet, Matrix) else pick(sheet, names, where, remedy)
    )


def beside(sheet: Sheet, names: Sequence[Hashable], where: str) -> pd.DataFrame:
    """The named columns, which are no measurements. Those of an AnnData's ``.obs`` go before its variables."""
    frame, found = sheet.obs if isinstance(sheet, Matrix) else sheet, {}
    for name in names:
        if name in frame.columns:
            found[name] = frame[name].array
        elif name in sheet.columns:
            found[name] = select(sheet, [name], where, "")[:][:, 0]
        else:
            raise ValueError(
                f"{where} has no column {name!r}; it has {listing(frame.columns) or 'none'}. Covariates and sizes are "
                "named columns of the table, or of an AnnData's .obs."
            )
    return pd.DataFrame(found, index=range(len(sheet)))
