"""A delimited file as a table: pandas reads it, and what comes back is checked.

Until the end, rows are indexed by their line in the file, and columns by their place.
"""

import re
from collections.abc import Iterable
from typing import Any, TextIO

import numpy as np
import pandas as pd

from .._environments.tables import MAX_COUNTED, listing, refuse_width
from . import numerals
from .header import UNNAMED, Header

STRAY_QUOTE = 'Delete a " that quotes nothing, such as a ditto mark, or write it as """".'
TITLE = "If a title stands above the names of the columns, delete it."


def read_delimited(
    file: TextIO, decimal: str | None, env_column: str | None, columns: list[str] | None
) -> pd.DataFrame:
    """``decimal`` is None unless the user gave it, and ``columns`` likewise."""
    header = Header.of(file, [name for name in (env_column, *(columns or ())) if name])
    names = header.names
    if columns is None:
        refuse_width(sum(map(bool, names)), "it", MAX_COUNTED)
    # Labels stay as they are written: 007 is not 7, and NA may be a treatment.
    labels = [*header.index, *(place for place, name in enumerate(names) if name == env_column)]
    frame = _body(file, header, decimal=decimal or ".", dtype=dict.fromkeys(labels, str))
    frame = _data_rows(frame, header)
    if not len(frame):
        raise ValueError(
            "it has the names of its columns, and no rows below them. Save it again with its data."
        )

    blank = frame.isna().all()
    kept = [place for place, name in enumerate(names) if not (UNNAMED.fullmatch(name) and blank[place])]
    index = [place for place in header.index if place in kept]
    if len(nameless := [place + 1 for place in kept if not names[place] and place not in index]) > 1:
        raise ValueError(
            f"its first line has no name for columns {listing(nameless)}. If that line is a title, delete it; "
            "otherwise name them."
        )
    wanted = [place for place in kept if columns is None or names[place] in columns]
    frame = _with_numbers(frame, header, labels, decimal, wanted)
    _check_width(frame, header)
    frame = frame[kept]
    if decimal is None:
        _check_thousands(frame[wanted].select_dtypes(float), file, header)
    if columns is None or header.numbered:
        _check_index(frame[[place for place in labels if place in frame]], index, header)
    frame = frame.fillna(dict.fromkeys(index, ""))
    frame = frame.set_index(index).rename_axis([None] * len(index)) if index else frame.reset_index(drop=True)
    return frame.rename(columns=names.__getitem__)


def _body(file: TextIO, header: Header, **options: Any) -> pd.DataFrame:
    """A row for each record below the header, blank or not. Only an empty cell is missing."""
    file.seek(0)
    for _ in range(header.lines):
        file.readline()
    options |= {"sep": header.separator, "skipinitialspace": True, "skip_blank_lines": False}
    options |= {"header": None, "names": range(max(len(header.names), header.fields)), "low_memory": False}
    try:
        return pd.read_csv(file, keep_default_na=False, na_values=[""], **options)
    except pd.errors.ParserError as error:
        if found := re.search(r"starting at row (\d+)", str(error)):
            line = header.lines + int(found[1]) + 1
            raise ValueError(f"a quote on line {line} is never closed. {STRAY_QUOTE}") from error
        if found := re.search(r"in line (\d+), saw", str(error)):
            raise _too_wide(header.lines + int(found[1]), header) from error
        raise


def _data_rows(frame: pd.DataFrame, header: Header) -> pd.DataFrame:
    """Without empty rows, and without the header where it is repeated."""
    text = frame.select_dtypes(exclude=["number", "bool"])
    cells = numerals.as_cells(text)
    breaks = pd.Series(text.to_numpy(object).ravel(), dtype="string[pyarrow]").str.count("\n").fillna(0)
    breaks = breaks.to_numpy(int).reshape(text.shape)
    frame.index = header.lines + (1 + breaks.sum(1)).cumsum() - breaks.sum(1)
    _refuse_swallowed(((1, name) for name in header.names if "\n" in name), header)
    _refuse_swallowed(((frame.index[i], text.iat[i, j]) for i, j in np.argwhere(breaks)), header)

    empty = frame.isna()
    empty[text.columns] = (cells == "").to_numpy(bool).reshape(text.shape)
    return frame.mask(empty)[~(empty.all(axis=1) | _repeats(frame, text.columns, cells, header))]


def _repeats(frame: pd.DataFrame, text: pd.Index, cells: pd.Series, header: Header) -> np.ndarray:
    """Which rows are the header again. ``cells`` are those of the columns ``text``."""
    names = (
        pd.Series(header.names[header.numbered :], dtype="string[pyarrow]").reindex(frame.columns).fillna("")
    )
    numbers = frame.select_dtypes("number")
    x, own = numbers.to_numpy(float), names[numbers.columns]
    # A joined file can bring its byte-order mark along, which also keeps the first name's quotes from being read.
    written = cells.str.strip('\ufeff"').str.lower().to_numpy(object).reshape(len(frame), len(text))
    same = (written == names[text].str.lower().to_numpy(object)).all(1)
    values = np.fmax(*(numerals.parse(own, mark, thousands=False) for mark in ".,"))
    equal = (x == values) | (np.isnan(x) & (own == "").to_numpy(bool))
    same &= equal.all(1)
    # Names such as 0, 1, 2 could be a row of counts, but then other rows would have those values too.
    counts = (names[text] == "").all() and equal[~same][:, ~np.isnan(values)].any()
    return same & (not counts)


def _refuse_swallowed(cells: Iterable[tuple[int, str]], header: Header) -> None:
    """A cell of several lines is a note, unless it holds a row's worth of separators, and a number."""
    for line, cell in cells:
        fields = re.split(f"[\n{header.separator}]", cell)
        if cell.count(header.separator) >= min(len(header.names), header.fields) - 1 and any(
            re.fullmatch(r"[\s+-]*[.,]?\d[\d.,eE+-]*\s*", field) for field in fields
        ):
            last = line + cell.count("\n")
            raise ValueError(
                f"quotes on line {line} and line {last} make one cell of the rows between. {STRAY_QUOTE}"
            )


def _with_numbers(
    frame: pd.DataFrame, header: Header, labels: list[int], decimal: str | None, wanted: list[int]
) -> pd.DataFrame:
    """Convert the columns that came back as text, though they mostly hold numbers. Their other text stays."""
    numbers, mark = frame.select_dtypes("number"), decimal or "."
    text = frame.select_dtypes(exclude=["number", "bool"]).drop(columns=labels, errors="ignore")
    cells = numerals.as_cells(text)
    values = numerals.parse(cells, mark, thousands=True)
    marked = np.where(cells.str.contains(mark, regex=False).to_numpy(bool), values, 0).reshape(text.shape)
    shown = any(
        numerals.shows_decimals(x[:, part.columns.isin(wanted)]).any()
        for x, part in ((numbers.to_numpy(float), numbers), (marked, text))
    )
    if not (decimal or shown):
        values = numerals.parse(cells, mark, thousands=False)
    values = values.reshape(text.shape)
    odd = np.isnan(values) & ~cells.isin(numerals.MISSING).to_numpy(bool).reshape(text.shape)
    numeric = odd.sum(0) <= (~np.isnan(values)).sum(0)

    for place in () if shown else text.columns[odd.any(0)].intersection(wanted):
        numerals.refuse_other_mark(text[place].rename(header.names[place]), mark)
    stray = odd[:, numeric].sum(1) > (~np.isnan(values[:, numeric])).sum(1) + numbers.count(axis=1)
    if stray.any():
        line = stray.idxmax()
        found = listing(frame.loc[line].dropna().map(str), 3)
        raise ValueError(
            f"line {line} has text ({found}) where the other lines have numbers. {TITLE} Otherwise delete that line."
        )
    converted = pd.DataFrame(values, text.index, text.columns)
    mixed = text.astype(object).where(odd, converted).loc[:, numeric & odd.any(0)]
    parts = [frame.drop(columns=text.columns[numeric]), converted.loc[:, numeric & ~odd.any(0)], mixed]
    return pd.concat(parts, axis=1)[frame.columns]


def _check_width(frame: pd.DataFrame, header: Header) -> None:
    beyond = frame.iloc[:, len(header.names) :].notna().any(axis=1)
    # R's row names are distinct, unless files were joined where a line is skipped.
    if header.numbered and frame[[0]].assign(file=frame.index - np.arange(len(frame))).duplicated().any():
        beyond = frame.iloc[:, len(header.names) - 1].notna()
    if beyond.any():
        raise _too_wide(beyond.idxmax(), header)


def _too_wide(line: int, header: Header) -> ValueError:
    return ValueError(
        f"its first line names {len(header.names) - header.numbered} columns, and line {line} has more. {TITLE} "
        f"Otherwise name every column, and put quotes round any cell that holds {header.separator!r}."
    )


def _check_thousands(floats: pd.DataFrame, file: TextIO, header: Header) -> None:
    """Values can't tell 1.2 from 1.200. So where it matters, the text is read as well."""
    x = floats.to_numpy()
    shown, whole = numerals.shows_decimals(x).any(0), (x == x.round()).any(0)
    doubtful = ~shown & (np.abs(x - x.round()) > 0).any(0) & (whole | ~shown.any())
    if doubtful.any():
        text = _body(file, header, dtype=str)[floats.columns[doubtful]].rename(
            columns=header.names.__getitem__
        )
        numerals.refuse_grouped(text, header.separator, bool(shown.any()))


def _check_index(labels: pd.DataFrame, index: list[int], header: Header) -> None:
    """Numbers that label rows are whole and not negative. They count up, or are distinct and evenly spread."""
    for place in index:
        cells = numerals.as_cells(given := labels[[place]].dropna())
        values = np.fmin(*(numerals.parse(cells, mark, thousands=True) for mark in ".,"))
        known = values[np.isfinite(values)]
        if len(known) <= len(values) / 2:
            continue
        odd = np.isfinite(values) & ((values != values.round()) | (values < 0))
        # Some four standard errors under the spread of a uniform law.
        bunched = known.std() < np.ptp(known) * (12**-0.5 - len(known) ** -0.5 / 2)
        shuffled = (np.diff(known) < 0).sum() > max(1, len(known) / 4)
        if odd.any() or (shuffled and (bunched or labels.duplicated().mean() > 0.02)):
            # It is rather the last name that is missing, and all others would be misplaced.
            if header.numbered:
                raise _too_wide(given.index[0], header)
            raise ValueError(
                f"column {place + 1} has no name, which marks an index, but its values look like measurements, such "
                f"as {cells[odd.argmax()]!r} on line {given.index[odd.argmax()]}. If they are, name it. If not, list "
                "the measurements with --columns."
            )
