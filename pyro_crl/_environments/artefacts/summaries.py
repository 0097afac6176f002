"""Rows that hold the mean, the sum or the like of the others."""

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pandas as pd

from ..tables import GLANCED_ROWS, glance

# Of the test that rows are summaries of the others; low, as a false alarm refuses the data.
SIGNIFICANCE = 1e-6
ROWS, COLUMNS = 8, 24  # that are looked at, the rows at each end; a budget
LABEL = r"(grand |sub-?)?totals?|sum|mean|average|avg|median|st(d|andard)?[. ]*(dev(iation)?|error)|std|sem"
REMEDY = "Delete every row that summarises others."


def refuse_labelled(frame: pd.DataFrame, where: str) -> None:
    """A summary that is too coarsely rounded to be told by its values often has a label, in the index or beside it."""
    for labels in [frame.index.get_level_values(-1), *(column for _, column in frame.iloc[:, :1].items())]:
        if pd.api.types.is_string_dtype(labels.dtype):
            text = pd.Series(labels.to_numpy(object), dtype="string[pyarrow]").fillna("")
            found = text.str.lower().str.strip(" :.").str.fullmatch(LABEL).to_numpy(bool)
            if 0 < found.mean() < 0.1:  # more of them are a category
                raise ValueError(
                    f"{where} has the label {text[found.argmax()]!r} on row {found.argmax() + 1}. {REMEDY} If that "
                    "one is a measurement, give it another label."
                )


def refuse_summaries(x: np.ndarray, columns: Sequence[Hashable], where: str) -> None:
    """Look for a row near either end that is the mean, the sum or the like of the rows before or after."""
    places = np.flatnonzero(np.ptp(glance(x[ROWS:-ROWS]), 0))[: min(COLUMNS, len(x) // 3)]
    for step in (1, -1) if len(places) else ():
        rows, numbers = x[::step, places], np.arange(1, len(x) + 1)[::step]
        for cut in range(len(x) - ROWS, len(x)):
            # Two columns rule out nearly every cut, at a fraction of the cost.
            if not any(_matches(rows[:cut, :2], rows[cut:, :2])):
                continue
            if found := _summary(rows[:cut], rows[cut:]):
                name, row = found[0], cut + found[1]
                raise ValueError(
                    f"{where} has the {name} of its other rows as row {numbers[row]} of {len(x)}, such as "
                    f"{rows[row, 0]:g} in column {columns[places[0]]!r}. {REMEDY}"
                )


def _summary(body: np.ndarray, rows: np.ndarray) -> tuple[str, int] | None:
    """A statistic that one of the rows equals, if such matches are no coincidence."""
    mean, spread, some = body.mean(0), body.std(0, ddof=1), body[:GLANCED_ROWS]
    # Each column's spread given those before it: a match in one that they nearly fix is no further evidence.
    own = abs(np.linalg.qr(some - mean).R.diagonal()) / len(some) ** 0.5 + 1e-12 * spread
    chances: dict[int, tuple[float, str]] = {}
    for name, row, value, tolerance in _matches(body, rows):
        width, distance = np.maximum(abs(rows[row] - value), _last_digit(rows[row]) / 2), abs(body - value)
        if rows[row].any() and not (distance <= tolerance).all(1).any():
            far = 1 + (np.square(value - mean) / spread**2).mean()
            chance = np.maximum((distance <= width).mean(0), width / own).clip(max=1).prod() / far**2
            chances[row] = min(chances.get(row, (1, name)), (chance, name))
    if math.prod(min(1, ROWS * chance) for chance, _ in chances.values()) > SIGNIFICANCE:
        return None
    row = min(chances)
    return chances[row][1], row


def _matches(body: np.ndarray, rows: np.ndarray) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """Each statistic that a row equals to the digits that it shows: its name, the row, its value and the tolerance."""
    n, mean, spread = len(body), body.mean(0), body.std(0, ddof=1)
    statistics = {
        "mean": mean,
        "sum": n * mean,
        "standard deviation": spread,
        "standard deviation, with divisor n,": spread * (1 - 1 / n) ** 0.5,
        "standard error": spread / n**0.5,
        "variance": spread**2,
        "median": np.median(body, 0),
        "minimum": body.min(0),
        "maximum": body.max(0),
        "count": np.full_like(mean, n),
    }
    rounding, shown = _last_digit(body[:100]).min(0) / 2, _last_digit(rows) / 2
    for name, value in statistics.items():
        # A spreadsheet takes its summaries from the values before they are rounded.
        gain = {"mean": 2.5 / n**0.5, "sum": 2.5 * n**0.5}.get(name, 1)
        tolerance = shown + gain * rounding + 5e-6 * abs(value)
        for row in np.flatnonzero((abs(rows - value) <= tolerance).all(1)):
            yield name, int(row), value, tolerance[row]


def _last_digit(values: np.ndarray) -> np.ndarray:
    """The unit of each value's last decimal place, from 1 down."""
    return 0.1 ** np.sum([values.round(places) != values for places in range(15)], 0)
