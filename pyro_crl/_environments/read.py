"""From the arguments of ``infer`` to checked environments."""

import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from . import counts
from .artefacts.counters import refuse_clocks, refuse_numbering
from .artefacts.summaries import refuse_labelled
from .covariates import Covariate, covariate_names, replicates_of, sizes_of
from .groups import small_groups, split
from .labels import without_labels
from .matrices import Matrix
from .names import by_name, check_names, column_names, control_names, refuse_lists, where
from .records import Columns, Environments
from .shards import Values, for_each, sharded
from .sheets import Sheet, as_sheet, beside, select
from .tables import MAX_COUNTED, as_numbers, bridged, listing, plain_name, refuse_width

MIN_ROWS = 20  # which leaves four rows to hold out
SCREEN_ROWS = 2  # of an experiment in a screen, where the control shows how the rows vary
# A threshold, for a continuous screen: fewer can't tell an effect on a few of them from a latent.
SCREEN_COLUMNS = 30
# In each environment, beyond the number of latents, so that its covariance is far from singular.
SPARE_ROWS = 10
# A budget of memory: a matrix with more stays as it came, as counts do whatever their number.
DENSE_VALUES = 1 << 24


@dataclass(frozen=True)
class Reading:
    """The arguments of ``infer`` that say what the values are. ``screen`` is whether the others allow for one."""

    counts: bool | Literal["auto"] = False
    layer: str | None = None
    covariates: Iterable[Hashable] | None = None
    size_column: Hashable = None
    replicates: Hashable = None
    screen: bool = False


def read(
    envs: Any,
    observational: Any,
    columns: Iterable[Hashable] | None,
    env_column: Hashable = None,
    n_latents: int = 1,
    reading: Reading = Reading(),  # noqa: B008
) -> Environments:
    """Check the user's tables, drop label columns, and convert the rest. There are at least ``n_latents``."""
    refuse_lists(
        env_column=env_column,
        size_column=reading.size_column,
        layer=reading.layer,
        replicates=reading.replicates,
    )
    controls, size_column = control_names(observational), reading.size_column
    covariates = covariate_names(reading.covariates, size_column, env_column)
    others = [
        name for name in dict.fromkeys([*covariates, size_column, reading.replicates]) if name is not None
    ]
    wanted = None if columns is None else column_names(columns)
    needed = None if wanted is None else [*wanted, *others]
    if env_column is None:
        places, small = None, tuple[Hashable, ...]()
        sheets = {
            name: as_sheet(table, where(name), needed, reading.layer) for name, table in by_name(envs).items()
        }
    else:
        sheets, places = split(envs, env_column, needed, reading.layer)
    least = SCREEN_ROWS if reading.screen and _suit_a_screen(sheets, controls, others) else MIN_ROWS
    if env_column is not None:
        small = small_groups(sheets, max(least, (SPARE_ROWS + n_latents) * (least == MIN_ROWS)), controls)
        sheets = {name: sheet for name, sheet in sheets.items() if name not in small}
        controls = [name for name in controls if name not in small]
    check_names(sheets, controls)
    for name, sheet in sheets.items():
        if len(sheet) < least:
            raise ValueError(f"{where(name)} has {len(sheet)} rows. Pass at least {least}.")
        refuse_labelled(sheet.obs.iloc[:, :0] if isinstance(sheet, Matrix) else sheet, where(name))

    names, first = tuple(sheets), controls[0] if controls else next(iter(sheets))
    given = tuple(plain_name(name) for name in sheets[first].columns)
    known = [beside(sheet, others, where(name)) for name, sheet in sheets.items()]
    chosen = [name for name in (_shared(sheets, first) if wanted is None else wanted) if name not in others]
    remedy = "Give every environment the same columns, or choose among them with columns=."
    remedy += " An AnnData's columns are its var_names." * isinstance(sheets[first], Matrix)
    sheets = {name: select(sheet, chosen, where(name), remedy) for name, sheet in sheets.items()}
    fitted, values, totals = _values(sheets, reading.counts, wanted is not None, least)
    few = [len(x) < MIN_ROWS for name, x in sheets.items() if name not in controls]
    if totals is None and reading.replicates is None and any(few) and np.mean(few) < 0.5:
        # Continuous columns are not made a screen for the sake of a stray group.
        return read(envs, observational, wanted, env_column, n_latents, replace(reading, screen=False))

    everything, environment = pd.concat(known), np.repeat(np.arange(len(names)), [len(x) for x in values])
    replicates = np.zeros(0, int)
    if reading.replicates is not None:
        replicates, recurring = replicates_of(everything[reading.replicates], environment)
        covariates += [reading.replicates] * (recurring and reading.replicates not in covariates)
    described = Columns(
        fitted,
        given,
        reading.layer,
        tuple(Covariate.of(everything[name], environment, names) for name in covariates),
        None if totals is None else float(np.median(np.concatenate(totals))),
        size_column,
        None if size_column is None else float(np.median(sizes_of(everything[size_column]))),
    )
    joined = np.arange(len(environment)) if places is None else np.concatenate([places[e] for e in names])
    data = Environments(
        names,
        tuple(map(names.index, controls)),
        described,
        values,
        tuple(described.known(own, totals[e] if totals else None) for e, own in enumerate(known)),
        tuple(sheet.index for sheet in sheets.values()),
        joined.argsort(),
        small,
        tuple(replicates[environment == e] for e in range(len(names))) if len(replicates) else (),
    )
    if columns is None and not isinstance(values[0], Matrix):  # a column that was chosen is a measurement
        _refuse_counters(data, "Each environment" if env_column is None else "The table")
    return data


# The names of the columns to fit, each environment's values, and if those are counts its rows' totals.
Found = tuple[tuple[Hashable, ...], tuple[Values, ...], list[np.ndarray] | None]


def _suit_a_screen(sheets: dict[Hashable, Sheet], controls: list[Hashable], others: list[Hashable]) -> bool:
    """Whether some control has rows enough, and many columns beside these ``others``."""
    found = (sheets[name] for name in controls if name in sheets)
    return any(len(x) >= MIN_ROWS and (~x.columns.isin(others)).sum() >= SCREEN_COLUMNS for x in found)


def _values(
    sheets: dict[Hashable, Sheet], counted: bool | Literal["auto"], chosen: bool, least: int
) -> Found:
    matrices = {where(name): sheet for name, sheet in sheets.items() if isinstance(sheet, Matrix)}
    first, somewhere = next(iter(sheets.values())), where(next(iter(sheets)))
    refuse_width(first.shape[1], somewhere, MAX_COUNTED)
    if len(matrices) == len(sheets):
        fitted, values = tuple(map(plain_name, first.columns)), sharded(list(matrices.values()))
        if found := _as_counts(sheets, fitted, values, counted):
            return found
        if sum(map(len, values)) * len(fitted) > DENSE_VALUES:
            refuse_width(len(fitted), somewhere)
            for_each(values, Matrix.check, list(matrices))
            return fitted, values, None
    frames = {name: x.to_frame(where(name)) if isinstance(x, Matrix) else x for name, x in sheets.items()}
    frames = without_labels(frames, False if chosen else counted)
    fitted = tuple(map(plain_name, next(iter(frames.values())).columns))
    arrays = tuple(as_numbers(frame, where(name)) for name, frame in frames.items())
    found = _as_counts(sheets, fitted, arrays, counted)
    refuse_width(0 if found else len(fitted), somewhere)
    for name, x in zip(sheets, arrays, strict=True):
        if (measured := (x == x).any(1).sum()) < least and fitted:
            raise ValueError(
                f"{where(name)} has {measured} rows that are not all missing. Pass at least {least}."
            )
    unmeasured = np.logical_and.reduce([np.isnan(x).all(0) for x in arrays])
    if unmeasured.any():
        raise ValueError(
            f"All values are missing in column {listing(fitted[i] for i in np.flatnonzero(unmeasured))}. Leave it out "
            "with columns=."
        )
    return found or (fitted, arrays, None)


def _as_counts(
    sheets: dict[Hashable, Sheet],
    columns: tuple[Hashable, ...],
    values: tuple[Values, ...],
    counted: bool | Literal["auto"],
) -> Found | None:
    """None if the values are continuous."""
    if counted is False or not columns:
        return None
    some = counts.glanced(values)
    if counted == "auto" and not counts.look_like_counts(some):
        return None
    if (summaries := counts.summary_columns(some)).any():
        names = listing(compress(columns, summaries))
        warnings.warn(f"Left out, being the total or the number of the other counts: {names}.", stacklevel=6)
        columns = tuple(compress(columns, ~summaries))
        values = tuple(x.without(summaries) if isinstance(x, Matrix) else x[:, ~summaries] for x in values)
    totals = counts.totals(dict(zip(map(where, sheets), values, strict=True)), columns)
    for (name, sheet), own in zip(sheets.items(), totals, strict=True):
        counts.refuse_empty(own, sheet.index, where(name))
    return columns, values, totals


def _refuse_counters(data: Environments, everywhere: str) -> None:
    columns, tables = data.columns.fitted, [bridged(x[:]) for x in data.values]
    for name, x in zip(data.names, tables, strict=True):
        if len(x) >= MIN_ROWS:  # fewer are in order by chance
            refuse_clocks(x, columns, where(name))
            refuse_numbering(x, columns, where(name))
    # The same table twice would make any column look even. It has a message of its own.
    if len({x[0].tobytes() for x in tables}) > 1:
        refuse_numbering(np.concatenate(tables), columns, everywhere)


def _shared(frames: dict[Hashable, Sheet], first: Hashable) -> list[Hashable]:
    reference = dict.fromkeys(frames[first].columns)
    for name, frame in frames.items():
        if frame.columns.equals(frames[first].columns):
            continue
        if extra := [column for column in frame.columns if column not in reference]:
            raise ValueError(
                f"{where(name)} has column {listing(extra)}, which environment {first!r} lacks. Give "
                "every environment the same columns, or choose among them with columns=."
            )
    return list(reference)
