"""From the arguments of ``infer`` to checked environments."""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .artefacts.copies import refuse_copies
from .artefacts.counters import refuse_clocks, refuse_numbering
from .artefacts.summaries import refuse_labelled, refuse_summaries
from .groups import large_enough, split
from .records import Columns, Environments
from .tables import (
    as_frame,
    as_numbers,
    column_names,
    glance,
    is_annotated,
    listing,
    pick,
    plain_name,
    refuse_missing,
    refuse_width,
)

MIN_ROWS = 20
SPARE_ROWS = 10  # in each environment, beyond the number of latents


def read(
    envs: Any,
    observational: Hashable,
    columns: Iterable[Hashable] | None,
    env_column: Hashable = None,
    most_latents: int = 1,
) -> Environments:
    """Check the user's tables, drop label columns, and convert the rest."""
    wanted = None if columns is None else _chosen(columns)
    if env_column is None:
        tables, places = _named(envs), None
        frames = {name: as_frame(table, where(name), wanted) for name, table in tables.items()}
    else:
        tables, (frames, places) = {env_column: envs}, split(envs, env_column, wanted)
        usable = sum(len(frame) >= MIN_ROWS for frame in frames.values())
        least = max(MIN_ROWS, SPARE_ROWS + min(most_latents, usable))
        frames = large_enough(frames, least, observational)
    names = tuple(frames)
    if len(names) < 2:
        raise ValueError(
            f"envs holds {f'only environment {names[0]!r}' if names else 'no environment'}. "
            "Pass an observational environment and one for each intervention."
        )
    if observational is not None and observational not in names:
        raise ValueError(
            f"No environment is named {observational!r}. Name the one without an intervention with "
            f"observational=, one of {listing(names)}; or pass None if there is none."
        )
    for name, frame in frames.items():
        if len(frame) < MIN_ROWS:
            raise ValueError(f"{where(name)} has {len(frame)} rows. Pass at least {MIN_ROWS}.")
        refuse_labelled(frame, where(name))

    first = names[0] if observational is None else observational
    table = tables[first if env_column is None else env_column]
    given = tuple(plain_name(name) for name in column_names(table, frames[first], env_column))
    chosen = _shared(frames, first) if wanted is None else wanted
    remedy = "Give every environment the same columns, or choose among them with columns=."
    frames = {name: pick(frame, chosen, where(name), remedy) for name, frame in frames.items()}
    constant = np.array([_constant(frame) for frame in frames.values()])
    blank = np.array([_blank(frame) for frame in frames.values()])  # a control often has no drug or dose
    is_label = (constant | blank).all(0) & constant.any(0)
    fitted = tuple(plain_name(name) for name, label in zip(chosen, is_label, strict=True) if not label)
    if is_label.any():
        labels = listing(name for name in chosen if name not in fitted)
        warnings.warn(f"Dropped as labels, being constant within every environment: {labels}.", stacklevel=4)

    refuse_width(len(fitted), where(first))
    frames = {name: frame.loc[:, ~is_label] for name, frame in frames.items()}
    _refuse_gaps(frames)
    values = tuple(as_numbers(frame, where(name)) for name, frame in frames.items())
    if any(map(is_annotated, tables.values())) and all(map(_are_counts, values)):
        warnings.warn(
            "The values look like raw counts, and are taken as continuous. Normalise them and take logarithms first.",
            stacklevel=4,
        )
    indices = tuple(frame.index for frame in frames.values())
    place = None if observational is None else names.index(observational)
    joined = (
        np.arange(sum(map(len, values))) if places is None else np.concatenate([places[e] for e in names])
    )
    data = Environments(names, place, Columns(fitted, given), values, indices, joined.argsort())
    _refuse_artefacts(data, long=env_column is not None, chosen=columns is not None)
    return data


def _refuse_artefacts(data: Environments, long: bool, chosen: bool) -> None:
    """A column that the user has chosen is a measurement, whatever it looks like."""
    columns = data.columns.fitted
    for name, x in zip(data.names, data.values, strict=True):
        refuse_copies(x, columns, where(name))
        refuse_summaries(x, columns, where(name))
        if not chosen:
            refuse_clocks(x, columns, where(name))
            refuse_numbering(x, columns, where(name))
    if chosen and not long:
        return
    joined = np.concatenate(data.values)
    if long:
        refuse_summaries(joined[data.order], columns, "The table")
    # The same table twice would make any column look even. It has a message of its own.
    if not chosen and len({x[0].tobytes() for x in data.values}) > 1:
        refuse_numbering(joined, columns, "The table" if long else "Each environment")


def where(name: Hashable) -> str:
    return f"Environment {name!r}"


def _named(envs: Any) -> dict[Hashable, Any]:
    if isinstance(envs, Mapping):
        return {plain_name(name): table for name, table in envs.items()}
    if (
        isinstance(envs, str | pd.DataFrame)
        or is_annotated(envs)
        or not isinstance(envs, Iterable)
        or getattr(envs, "ndim", 3) != 3
    ):
        raise ValueError(
            f"envs is a single {type(envs).__name__}. Name the column that gives each row's environment with "
            "env_column=, or pass a dict or a list with one (rows, columns) table for each environment."
        )
    tables = list(envs)
    if any(isinstance(t, tuple) and len(t) == 2 and isinstance(t[1], pd.DataFrame) for t in tables):
        raise ValueError("envs holds (name, table) pairs, as groupby gives. Pass dict(list(envs)).")
    return dict(enumerate(tables))


def _shared(frames: dict[Hashable, pd.DataFrame], first: Hashable) -> list[Hashable]:
    reference = dict.fromkeys(frames[first].columns)
    for name, frame in frames.items():
        if extra := [column for column in frame.columns if column not in reference]:
            raise ValueError(
                f"{where(name)} has column {listing(extra)}, which environment {first!r} lacks. Give "
                "every environment the same columns, or choose among them with columns=."
            )
    return list(reference)


def _chosen(columns: Iterable[Hashable]) -> list[Hashable]:
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise ValueError(
            f"columns={columns!r} is not a list. Pass a list of names, or of positions for arrays."
        )
    names = [plain_name(name) for name in columns]
    if any(isinstance(name, bool) for name in names):
        raise ValueError("columns holds booleans. Pass names or positions, such as table.columns[mask].")
    return list(dict.fromkeys(names))


def _constant(frame: pd.DataFrame) -> np.ndarray:
    """Which columns hold one value throughout. A missing value is not a value."""
    constant = frame.iloc[0].notna().to_numpy() & ~frame.iloc[0].isin([np.inf, -np.inf]).to_numpy()
    plain = np.array([isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes], bool)
    numbers = frame.loc[:, plain].to_numpy()
    constant[plain] &= (numbers == numbers[0]).all(0)
    for place in np.flatnonzero(constant & ~plain):
        constant[place] = frame.iloc[:, place].astype(str).nunique(dropna=False) == 1
    return constant


def _blank(frame: pd.DataFrame) -> np.ndarray:
    blank = frame.iloc[0].isna().to_numpy(copy=True)
    blank[blank] = frame.loc[:, blank].isna().all().to_numpy()
    return blank


def _refuse_gaps(frames: dict[Hashable, pd.DataFrame]) -> None:
    """Count the missing values of all environments at once, so that one message tells the whole of it."""
    counts = {name: frame.isna().sum() for name, frame in frames.items()}
    if gappy := [name for name, count in counts.items() if count.any()]:
        subject = f"{where(gappy[0])} has" if len(gappy) == 1 else f"Environments {listing(gappy)} have"
        refuse_missing(sum(counts.values()), subject)


def _are_counts(x: np.ndarray) -> bool:
    x = glance(x)
    return bool(((x >= 0) & (x == x.round())).all())
