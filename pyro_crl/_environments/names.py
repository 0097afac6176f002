"""The names of the environments, of the controls among them, and of the chosen columns."""

from collections.abc import Hashable, Iterable, Mapping, Sized
from typing import Any

import pandas as pd

from .tables import is_annotated, listing, plain_name

MAX_ENVIRONMENTS = 2000  # a budget


def where(name: Hashable) -> str:
    return f"Environment {name!r}"


def by_name(envs: Any) -> dict[Hashable, Any]:
    if isinstance(envs, Mapping):
        return {plain_name(name): table for name, table in envs.items()}
    if (
        isinstance(envs, str | pd.DataFrame)
        or is_annotated(envs)
        or not isinstance(envs, Iterable)
        or getattr(envs, "ndim", 3) < 3
    ):
        raise ValueError(
            f"envs is a single {type(envs).__name__}. Name the column that gives each row's environment with "
            "env_column=, or pass a dict or a list with one (rows, columns) table for each environment."
        )
    tables = list(envs)
    if any(isinstance(t, tuple) and len(t) == 2 and isinstance(t[1], pd.DataFrame) for t in tables):
        raise ValueError("envs holds (name, table) pairs, as groupby gives. Pass dict(list(envs)).")
    return dict(enumerate(tables))


def control_names(observational: Any) -> list[Hashable]:
    """A tuple is one name, as ``groupby`` gives it."""
    if isinstance(observational, Hashable):
        return [] if observational is None else [observational]
    if not isinstance(observational, Iterable) or not (
        names := list(dict.fromkeys(map(plain_name, observational)))
    ):
        raise ValueError(
            f"observational={observational!r} can't be used. Pass a name, a list of names, or None."
        )
    return names


def check_names(sheets: Mapping[Hashable, Sized], controls: list[Hashable]) -> None:
    if len(sheets) < 2:
        raise ValueError(
            f"envs holds {f'only environment {next(iter(sheets))!r}' if sheets else 'no environment'}. "
            "Pass an observational environment and one for each intervention."
        )
    if len(sheets) > MAX_ENVIRONMENTS:
        raise ValueError(
            f"There are {len(sheets):,} environments. Pass at most {MAX_ENVIRONMENTS:,}: join replicates, or leave "
            "some out."
        )
    if unknown := [name for name in controls if name not in sheets]:
        raise ValueError(
            f"No environment is named {listing(unknown)}. Name the one without an intervention with "
            f"observational=, one of {listing(sheets)}; or pass None if there is none."
        )


def column_names(columns: Iterable[Hashable]) -> list[Hashable]:
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise ValueError(
            f"columns={columns!r} is not a list. Pass a list of names, or of positions for arrays."
        )
    names = [plain_name(name) for name in columns]
    if any(isinstance(name, bool) for name in names):
        raise ValueError("columns holds booleans. Pass names or positions, such as table.columns[mask].")
    return list(dict.fromkeys(names))


def refuse_lists(**arguments: Any) -> None:
    """Each of these arguments takes one name."""
    for argument, name in arguments.items():
        if not isinstance(name, Hashable):
            raise ValueError(
                f"{argument}={name!r} is a {type(name).__name__}. Pass one name."
                + " To label the rows by several columns, join those into one." * (argument == "env_column")
            )
