"""From the files that people save to the tables that ``infer`` takes. All names become text."""

import csv
import glob
import gzip
import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd

from .._environments.groups import with_column
from .._environments.tables import is_annotated, listing
from .._memory import memory_explained
from .delimited import STRAY_QUOTE, read_delimited
from .header import respelt

TEXT = (".csv", ".tsv", ".txt")
KINDS = (*TEXT, *(f"{kind}.gz" for kind in TEXT), ".xlsx", ".parquet", ".pq", ".h5ad")


def expanded(paths: list[Path]) -> list[Path]:
    """With each pattern replaced by the files that match it, as not every shell does that."""
    matches = [[] if path.exists() else sorted(map(Path, glob.glob(str(path)))) for path in paths]
    return [each for path, found in zip(paths, matches, strict=True) for each in found or [path]]


def read_environments(
    paths: list[Path], decimal: str | None, columns: list[str] | None = None
) -> dict[str, Any]:
    """A table for each file, named by its stem."""
    if len(paths) == 1 and paths[0].is_file():
        raise ValueError(
            "There is one file. Pass one for each environment, or name the column that gives each row's "
            "environment with --env-column."
        )
    stems = [path.name[: len(path.name) - len(_kind(path))] for path in paths]
    if twins := [str(path) for path, stem in zip(paths, stems, strict=True) if stems.count(stem) > 1]:
        raise ValueError(
            f"The files {', '.join(twins)} would name one environment twice. Rename or drop one."
        )
    tables = [read_file(path, decimal, None, columns) for path in paths]
    frames = [table for table in tables if not is_annotated(table)]
    for frame in frames[1:]:
        frame.columns = respelt(list(frame.columns), list(frames[0].columns))
    return dict(zip(stems, tables, strict=True))


def read_long(
    paths: list[Path], env_column: str, decimal: str | None, columns: list[str] | None = None
) -> Any:
    if len(paths) > 1:
        raise ValueError(
            f"--env-column is for one long table, and there are {len(paths)} files. Drop it, or join them."
        )
    table = read_file(paths[0], decimal, env_column, columns)
    if not is_annotated(table):
        table = with_column(table, env_column)
    frame = table.obs if is_annotated(table) else table
    for place in (frame.columns == env_column).nonzero()[0]:
        labels = frame.iloc[:, place].astype(object).map(lambda label: str(label).strip(), na_action="ignore")
        frame.isetitem(place, labels.mask(labels == ""))
    return table


def read_file(
    path: Path, decimal: str | None, env_column: str | None = None, columns: list[str] | None = None
) -> Any:
    """A DataFrame, or an AnnData."""
    kind = _kind(path)
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder. Pass its files, as in {str(path)!r}/*.csv.")
    if not path.is_file():
        raise ValueError(f"There is no file {str(path)!r}. Check the path.")
    if not kind:
        raise ValueError(
            f"{str(path)!r} is of an unknown kind. Save it as .csv, .tsv, .csv.gz, .xlsx, .parquet or .h5ad."
        )
    try:
        with memory_explained():
            if kind == ".h5ad":
                return _read_h5ad(path)
            if kind in (".parquet", ".pq"):
                return pd.read_parquet(path).rename(columns=str)
            opener: Any = gzip.open if kind.endswith(".gz") else open
            with (
                _sheet(path, decimal) if kind == ".xlsx" else opener(path, "rt", encoding="utf-8-sig") as file
            ):
                return read_delimited(file, decimal, env_column, columns)
    except UnicodeError as error:
        raise ValueError(f"{str(path)!r} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except csv.Error as error:
        raise ValueError(
            f"{str(path)!r} can't be read: a quote in its first lines opens a cell that runs on. {STRAY_QUOTE}"
        ) from error
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{str(path)!r} can't be read: it is cut short, or is no {kind} file ({error}). Copy or save it again."
        ) from error
    except Exception as error:  # the libraries have errors of their own for damaged files
        raise ValueError(f"{str(path)!r} can't be read: {error}") from error


def _kind(path: Path) -> str:
    return next((kind for kind in KINDS if path.name.lower().endswith(kind)), "")


def _read_h5ad(path: Path) -> Any:
    try:
        import anndata
    except ImportError as error:
        raise ValueError("it needs anndata. Run: pip install 'pyro-crl[anndata]'") from error
    return anndata.read_h5ad(path)


def _sheet(path: Path, decimal: str | None) -> io.StringIO:
    """A workbook's one sheet of numbers as delimited text, so that it gets the same checks."""
    sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    tables = {name: sheet for name, sheet in filled.items() if _has_numbers(sheet)} or filled
    if len(tables) > 1:
        raise ValueError(
            f"it has the sheets {listing(tables)}. Save each that you need as a file of its own."
        )
    sheet = next(iter(tables.values()), pd.DataFrame())
    text = sheet.fillna("").map(
        lambda cell: str(cell).replace(".", decimal or ".") if isinstance(cell, float) else str(cell)
    )
    return io.StringIO(text.to_csv(header=False, index=False, quoting=csv.QUOTE_ALL), newline=None)


def _has_numbers(sheet: pd.DataFrame) -> bool:
    """Side by side, which notes and lists of settings have not."""
    return bool(
        sheet.apply(lambda cells: pd.to_numeric(cells.astype(str), errors="coerce")).count(axis=1).max() > 1
    )
