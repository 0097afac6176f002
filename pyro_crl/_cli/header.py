"""The first lines of a delimited file: its separator, and the names of its columns."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Self, TextIO

import pandas as pd

SEPARATORS = "\t;,"  # the likelier to be part of a name, the later
QUOTED = re.compile(r'(?<![^\n\t;, ])("[^"]*")+')
UNNAMED = re.compile(r"(Unnamed: \d+)?")
CHARACTERS, ROWS = 1 << 20, 20  # a budget: how much of a file is read to recognise its layout


@dataclass(frozen=True)
class Header:
    """``fields`` is the most that the first rows have, and ``lines`` those that the names take.

    R's write.table gives the index no field at all. Such a header is ``numbered``, and gains an empty first name.
    """

    separator: str
    names: list[str]
    numbered: bool
    fields: int
    lines: int

    @classmethod
    def of(cls, file: TextIO, known: list[str]) -> Self:
        unquoted = [line for line in QUOTED.sub("x", file.read(CHARACTERS)).split("\n") if line.strip()]
        first, second, *_ = [*unquoted[:2], "", ""]
        separator = max(SEPARATORS, key=lambda each: (each in first, each in second))
        file.seek(0)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        records = ([field.strip() for field in record] for record in reader)
        names, lines = next(filter(any, records), []), reader.line_num
        rows = list(islice(records, ROWS))
        full = [row for row in rows if any(row) and row != names]
        _check(names, full[0] if full else [], separator)
        names = respelt(names, known)
        numbered = {len(each) for each in full[:3]} == {len(names) + 1} and bool(full[0][-1])
        return cls(separator, [""] * numbered + names, numbered, max(map(len, rows), default=0), lines)

    @property
    def index(self) -> list[int]:
        """The places of the first columns that have no name."""
        return list(takewhile(lambda place: UNNAMED.fullmatch(self.names[place]), range(len(self.names))))


def respelt(names: list[str], known: list[str]) -> list[str]:
    """A name takes the case of a known one, if it is the only match both ways."""
    counts = Counter(name.casefold() for name in names) + Counter(name.casefold() for name in set(known))
    spellings = {name.casefold(): name for name in known if counts[name.casefold()] == 2}
    return [spellings.get(name.casefold(), name) for name in names]


def _check(names: list[str], row: list[str], separator: str) -> None:
    titled = sum(map(bool, names)) < 2 and (len(row) < 2 or sum(map(bool, row)) > 2)
    numbers = pd.to_numeric(pd.Series(names, dtype=str).str.replace(",", "."), errors="coerce")
    # Numbers may be names, such as wavelengths, if several rise in turn.
    headless = numbers.notna().all() and not (
        numbers.is_monotonic_increasing and (len(names) > 3 or names[:1] == ["0"])
    )
    if titled or headless or names[0].startswith("sep="):
        hint = " If these numbers are the names, put a letter before each." if headless and names else ""
        raise ValueError(
            f"its first line is {separator.join(names)[:60]!r}. Begin the file with the names of its columns, "
            f"separated by commas, semicolons or tabs, and delete any title above them.{hint}"
        )
