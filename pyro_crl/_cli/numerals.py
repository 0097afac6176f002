"""Numbers as people write them, and the checks on which mark is the decimal one.

Cells are a flat series of text without outer spaces. Patterns keep to the syntax that Arrow knows.
"""

import numpy as np
import pandas as pd

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "-nan", "NULL", "null", "None", "<NA>"]
SPACERS = "'’ \u00a0\u202f"  # these separate thousands, whatever the decimal mark
# A threshold: so few values can all have three decimals by chance, where trailing zeros are left out.
CHANCE_VALUES = 10
OTHER = {".": ",", ",": "."}


def as_cells(frame: pd.DataFrame) -> pd.Series:
    """Row by row."""
    return pd.Series(frame.to_numpy(object).ravel(), dtype="string[pyarrow]").fillna("").str.strip()


def parse(cells: pd.Series, mark: str, thousands: bool) -> np.ndarray:
    """NaN for what is no number. With ``thousands``, the mark that is not the decimal one may separate those."""
    spacers, cells = SPACERS + OTHER[mark] * thousands, cells.str.replace("−", "-")
    grouped = cells.str.fullmatch(_grouped(spacers) + rf"([{mark}]\d*)?")
    cells = cells.mask(grouped, cells.str.replace(f"[{spacers}]", "", regex=True))
    cells = cells.mask(cells.str.contains(OTHER[mark], regex=False), "").str.replace(mark, ".")
    return pd.to_numeric(cells.to_numpy(object), errors="coerce").astype(float)


def _grouped(spacers: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}([{spacers}]\d{{3}})+"


def shows_decimals(values: np.ndarray) -> np.ndarray:
    """Which values have a fraction that could not be a group of thousands, as that of 1.2 or 4.866 could."""
    sizes = np.abs(np.where(np.isfinite(values), values, 0))
    return (sizes % 1 > 0) & ((sizes < 1) | (sizes > 1000) | (np.abs(sizes - sizes.round(3)) > 1e-9))


def refuse_other_mark(column: pd.Series, mark: str) -> None:
    """Refuse a column that is text only because of the decimal mark."""
    cells, other = as_cells(column.dropna().to_frame()), OTHER[mark]
    now, then = (np.isfinite(parse(cells, each, each == other)) for each in (mark, other))
    if (then & ~now).any() and then.mean() > 0.5:
        remedy = "pass --decimal; if it separates thousands, pass --decimal=."
        raise ValueError(
            f"column {column.name!r} has values such as {cells[then & ~now].iloc[0]!r}. If {other!r} is the decimal "
            f"mark, {remedy if mark == '.' else 'leave out --decimal.'}"
        )


def refuse_grouped(text: pd.DataFrame, separator: str, shown: bool) -> None:
    """Refuse a column in which every point could separate thousands, and some numbers have none.

    Even that is not needed where the separator suggests a decimal comma. If other columns have ``shown`` decimals, a
    few values of that form are taken for chance.
    """
    cells = as_cells(text)
    pointed, bare, grouped = (
        cells.str.fullmatch(pattern).to_numpy(bool).reshape(text.shape)
        for pattern in (r".*\..*", r"[+-]?\d{1,3}", _grouped("."))
    )
    doubtful = pointed.any(0) & (grouped >= pointed).all(0)
    if shown or (pointed > grouped).any():
        doubtful &= bare.any(0) & (pointed.sum(0) > CHANCE_VALUES)
    elif separator == ",":
        doubtful &= bare.any(0)
    if doubtful.any():
        column = text.iloc[:, doubtful.argmax()][pointed[:, doubtful.argmax()]]
        raise ValueError(
            f"column {column.name!r} has values such as {column.iloc[0]!r}, whose point could separate thousands. "
            "If it does, pass --decimal; if it is the decimal mark, pass --decimal=."
        )
