"""From the files that people save to the tables that ``infer`` takes. All names become text."""

import csv
import re
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from .._environments.tables import is_annotated, listing

SEPARATORS = "\t;,"  # the likelier to be part of a name, the later
TEXT = (".csv", ".tsv", ".txt")
ENCODING = "utf-8-sig"
UNNAMED = re.compile(r"(Unnamed: \d+)?")
FRACTION = {mark: re.compile(rf"[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?") for mark in ".,"}


def read_environments(paths: list[Path], decimal: str) -> dict[str, Any]:
    """A table for each file, named by its stem."""
    if len(paths) == 1 and paths[0].is_file():
        raise ValueError(
            "There is one file. Pass one for each environment, or name the column that gives each row's "
            "environment with --env-column."
        )
    stems = [path.stem for path in paths]
    if twins := [str(path) for path in paths if stems.count(path.stem) > 1]:
        raise ValueError(
            f"The files {', '.join(twins)} would name one environment twice. Rename or drop one."
        )
    return {path.stem: read_file(path, decimal) for path in paths}


def read_long(paths: list[Path], env_column: str, decimal: str) -> Any:
    if len(paths) > 1:
        raise ValueError(
            f"--env-column is for one long table, and there are {len(paths)} files. Drop it, or join them."
        )
    table = read_file(paths[0], decimal, env_column)
    frame = table.obs if is_annotated(table) else table
    if env_column in frame:
        labels = frame[env_column].astype(object).map(lambda label: str(label).strip(), na_action="ignore")
        frame[env_column] = labels.mask(labels == "")
    return table


def read_file(path: Path, decimal: str, env_column: str | None = None) -> Any:
    """A DataFrame, or an AnnData."""
    suffix = path.suffix.lower()
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder. Pass its files, as in {str(path)!r}/*.csv.")
    if not path.is_file():
        raise ValueError(f"There is no file {str(path)!r}. Check the path.")
    if suffix not in (*TEXT, ".parquet", ".pq", ".h5ad"):
        raise ValueError(f"{str(path)!r} is of an unknown kind. Save it as .csv, .tsv, .parquet or .h5ad.")
    try:
        if suffix in TEXT:
            return _read_text(path, decimal, env_column)
        return _read_h5ad(path) if suffix == ".h5ad" else pd.read_parquet(path).rename(columns=str)
    except UnicodeError as error:
        raise ValueError(f"{str(path)!r} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except Exception as error:  # the libraries have errors of their own for damaged files
        raise ValueError(f"{str(path)!r} can't be read: {error}") from error


def _read_h5ad(path: Path) -> Any:
    try:
        import anndata
    except ImportError as error:
        raise ValueError("it needs anndata. Run: pip install 'pyro-crl[anndata]'") from error
    return anndata.read_h5ad(path)


def _read_text(path: Path, decimal: str, env_column: str | None) -> pd.DataFrame:
    separator, names, row = _head(path)
    numbered = len(row) == len(names) + 1 and bool(row[-1])  # R's write.table gives the index no field at all
    names = [""] * numbered + names
    index = list(takewhile(lambda place: UNNAMED.fullmatch(names[place]), range(len(names))))
    # Labels stay as they are written: 007 is not 7, and NA may be a treatment.
    labels = [place for place, name in enumerate(names) if name == env_column or place in index]
    width = max(len(names), len(row))
    options: dict[str, Any] = {"sep": separator, "encoding": ENCODING, "skipinitialspace": True}
    options |= {"header": None, "skiprows": 1, "names": range(width), "low_memory": False}
    frame = pd.read_csv(path, decimal=decimal, converters=dict.fromkeys(labels, str), **options)
    blank = frame.isna() | (frame == "")
    if (numbered and not _are_row_names(frame[0])) or not blank.iloc[:, len(names) :].all(axis=None):
        raise ValueError(
            f"its first line names {len(names) - numbered} columns, and its rows have more. Mend that line."
        )
    empty = blank.all(axis=1)
    if empty.any():  # a row of NA is missing values, and no empty row
        empty = pd.read_csv(path, dtype=str, na_filter=False, **options).eq("").all(axis=1)
    kept = [place for place, name in enumerate(names) if name or not blank[place].all()]
    frame = frame.loc[~empty, kept].reset_index(drop=True)
    if index := [place for place in index if place in kept]:
        frame = frame.set_index(index).rename_axis([None] * len(index))
    if len(nameless := [place + 1 for place in frame if not names[place]]) > 1:
        raise ValueError(
            f"its first line has no name for columns {listing(nameless)}. If that line is a title, delete it; "
            "otherwise name them."
        )
    frame = frame.rename(columns=lambda place: names[place])
    _check_decimal(frame, decimal)
    return frame


def _are_row_names(column: pd.Series) -> bool:
    return column.is_unique and not column.str.fullmatch(FRACTION["."]).any()


def _head(path: Path) -> tuple[str, list[str], list[str]]:
    """The separator, and the fields of the first two lines."""
    with path.open(encoding=ENCODING, newline="") as file:
        first, second = file.readline(), file.readline()
        unquoted = [re.sub(r'"[^"]*"', "", line) for line in (first, second)]
        separator = max(SEPARATORS, key=lambda each: (each in unquoted[0], each in unquoted[1]))
        rows = csv.reader(chain([first, second], file), delimiter=separator, skipinitialspace=True)
        names, row = ([field.strip() for field in next(rows, [])] for _ in range(2))
    titled = sum(map(bool, names)) < 2 and (len(row) < 2 or sum(map(bool, row)) > 2)
    numbers = pd.to_numeric(pd.Series(names, dtype=str).str.replace(",", "."), errors="coerce")
    # Numbers may be names, such as wavelengths, if several rise in turn.
    headless = numbers.notna().all() and not (
        numbers.is_monotonic_increasing and (len(names) > 3 or names[:1] == ["0"])
    )
    if titled or headless or first.startswith("sep="):
        raise ValueError(
            f"its first line is {first.strip()[:60]!r}. Begin the file with the names of its columns, separated by "
            "commas, semicolons or tabs."
        )
    return separator, names, row


def _check_decimal(frame: pd.DataFrame, decimal: str) -> None:
    """Refuse a table whose fractions all have the other decimal mark."""
    other, remedy = (",", "pass --decimal") if decimal == "." else (".", "leave out --decimal")
    if frame.select_dtypes(float).notna().any(axis=None):
        return
    for name, column in frame.head(1000).select_dtypes(exclude="number").items():
        found = column.dropna().astype(str).str.strip()
        if (fractions := found.str.fullmatch(FRACTION[other])).sum() > len(found) / 2:
            raise ValueError(
                f"column {name!r} has values such as {found[fractions].iloc[0]!r}. If {other!r} is the decimal mark, "
                f"{remedy}; if it separates thousands, save the file without it."
            )
