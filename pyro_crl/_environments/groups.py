"""One long table, or an AnnData, as a table for each environment."""

import re
import unicodedata
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from .matrices import Matrix
from .sheets import Sheet, as_sheet, beside
from .tables import is_annotated, listing, plain_name

# What two spellings of a label may differ in, besides case.
IMMATERIAL = re.compile(
    r"""
    (?<!\d)[\s_]+ | [\s_]+(?![\s_]*\d)  # a gap, unless it is between digits
    | (?<=\w)[-.](?=[^\W\d])            # a hyphen or a point, unless it could belong to a number
    | (?<=\d)\.0+(?!\d) | (?<=(?<!\d)0\.\d)0+(?!\d) | [.,;:]$
    | [\0\u200b-\u200d\ufeff]
    """,
    re.VERBOSE,
)
ALIKE = str.maketrans("μ,‐–—−", "u.----")
DITTO = ('"', '""', "''", "〃", "ditto")


def split(
    table: Any, env_column: Hashable, columns: list[Hashable] | None, layer: str | None
) -> tuple[dict[Hashable, Sheet], dict[Hashable, np.ndarray]]:
    """Each environment's rows, and their places in the table. Environments are in the order of their first rows."""
    if isinstance(table, dict | list | tuple):
        raise ValueError(
            f"env_column= is for one long table, and envs is a {type(table).__name__}. Pass a DataFrame or an "
            "AnnData, or leave env_column out."
        )
    table = with_column(table, env_column) if isinstance(table, pd.DataFrame) else table
    where = "The AnnData" if is_annotated(table) else "The table"
    sheet = as_sheet(
        table, where, None if columns is None else [*dict.fromkeys([*columns, env_column])], layer
    )
    if is_annotated(table):
        labels = _labels(sheet.obs, env_column, "The AnnData's .obs")
    else:
        found = (
            beside(sheet, [env_column], where)
            if env_column in sheet.columns
            else pd.DataFrame(columns=sheet.columns)
        )
        labels = _labels(found, env_column, where)
        if columns is not None and env_column in columns:
            raise ValueError(f"columns= has {env_column!r}, which names the environments. Leave it out.")
        sheet = (
            sheet.without(sheet.columns == env_column)
            if isinstance(sheet, Matrix)
            else sheet.drop(columns=[env_column])
        )
    if not len(labels):
        raise ValueError(f"{where} has no rows. Pass one with a row for each measurement.")
    codes, names = pd.factorize(labels)
    _refuse_misspelt(list(names), env_column)
    parts = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
    places = {plain_name(name): part for name, part in zip(names, parts, strict=False)}
    return {name: sheet.take(part) for name, part in places.items()}, places


def with_column(table: pd.DataFrame, name: Hashable) -> pd.DataFrame:
    """A level of the index becomes a column, if only it has this name."""
    return table.reset_index([name]) if name in table.index.names and name not in table else table


def small_groups(frames: dict[Hashable, Sheet], least: int, controls: list[Hashable]) -> tuple[Hashable, ...]:
    """Those that are left out for having too few rows. The largest control stays, to be refused by name."""
    observational = max(controls, key=lambda name: len(frames.get(name, ())), default=None)
    small = tuple(name for name, frame in frames.items() if len(frame) < least and name != observational)
    if small and len(frames) - len(small) < 2:
        raise ValueError(
            f"The groups {listing(small)} have fewer than {least} rows each, which leaves no two environments. "
            "Check that env_column= names the experiment of each row."
        )
    if small:
        warnings.warn(f"Left out, having fewer than {least} rows: {listing(small, 100)}.", stacklevel=5)
    return small


def _refuse_misspelt(names: list[Hashable], env_column: Hashable) -> None:
    seen: dict[str, Hashable] = {}
    for name in names:
        text = unicodedata.normalize("NFKC", str(name)).casefold().strip()
        if text in DITTO:
            raise ValueError(
                f"Column {env_column!r} has the ditto mark {name!r}. Write each row's label out."
            )
        key = IMMATERIAL.sub("", text.translate(ALIKE))
        if key in seen:
            raise ValueError(
                f"Column {env_column!r} has the labels {seen[key]!r} and {name!r}. If they are one experiment, spell "
                "them alike. If not, give them clearly different names, or pass a table for each environment."
            )
        seen[key] = name


def _labels(frame: pd.DataFrame, env_column: Hashable, where: str) -> pd.Series:
    if env_column not in frame.columns:
        raise ValueError(
            f"{where} has no column {env_column!r}; it has {listing(frame.columns) or 'none'}. Name the one that "
            "gives each row's environment with env_column=."
        )
    labels = frame[env_column]
    if missing := int(labels.isna().sum()):
        raise ValueError(
            f"{where} has missing values: {missing} in column {env_column!r}. Name the environment of those rows, "
            "or drop them."
        )
    return labels
