"""Rows that a network will read, such as images or spectra. They keep their shape and their type."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from .groups import split
from .images import LEAST_SIDE, batches, channels_first
from .matrices import Matrix, is_matrix
from .names import by_name, check_names, column_names, control_names, refuse_lists, where
from .records import Columns, Environments
from .sheets import as_sheet, select
from .tables import as_numbers, plain_name

# Half of them are the evidence, and those must be enough for a covariance of twenty latents.
LEAST_ROWS = 60


@dataclass(frozen=True)
class Stack:
    """An environment's rows along the first axis, their index, and the names of their columns if they have any."""

    values: np.ndarray
    index: pd.Index
    columns: tuple[Hashable, ...] = ()

    def __len__(self) -> int:
        return len(self.values)


def holds_images(envs: Any) -> bool:
    """Whether the rows of some environment have more than one axis."""

    def axes(rows: Any) -> int:
        if isinstance(rows, list | tuple):
            return 1 + (axes(rows[0]) if rows else 0)
        rows = rows.values if isinstance(rows, Stack) else rows
        return len(rows.shape) if hasattr(rows, "shape") else np.ndim(rows)

    each = [*envs.values()] if isinstance(envs, Mapping) else envs
    return any(axes(rows) > 2 for rows in each) if isinstance(each, list | tuple) else axes(envs) > 3


def read_arrays(
    envs: Any, observational: Any, columns: Iterable[Hashable] | None, env_column: Hashable, layer: str | None
) -> Environments:
    """Checked environments whose values are the user's arrays. No column is dropped, and no array is copied."""
    refuse_lists(env_column=env_column, layer=layer)
    controls, wanted = control_names(observational), [] if columns is None else column_names(columns)
    if env_column is None:
        given, places = by_name(envs), None
    else:
        given, places = split(envs, env_column, wanted or None, layer)
    stacks: dict[Hashable, Stack] = {}
    for name, rows in given.items():
        stacks[name] = as_stack(rows, where(name), wanted, layer)
        if columns is None and stacks[name].columns and rows.shape[1] > len(stacks[name].columns):
            raise ValueError(
                f"{where(name)} has more columns than the first. Give every environment the same columns, or choose "
                "among them with columns=."
            )
        wanted = list(stacks[name].columns) or wanted
    check_names(stacks, controls)

    (first, like), *_ = stacks.items()
    if columns is not None and not like.columns:
        raise ValueError(
            "columns= chooses among named columns, and these rows have none. Index the arrays instead."
        )
    for name, stack in stacks.items():
        if len(stack) < LEAST_ROWS:
            raise ValueError(
                f"{where(name)} has {len(stack)} rows. Pass at least {LEAST_ROWS}, and better a thousand, as half of "
                "them train the network."
            )
        if stack.values.shape[1:] != like.values.shape[1:]:
            raise ValueError(
                f"{where(name)} has rows of the shape {stack.values.shape[1:]}, and environment {first!r} has "
                f"{like.values.shape[1:]}. Crop or resize them to one shape."
            )
        if (stack.values.dtype.kind == "f") != (like.values.dtype.kind == "f"):
            raise ValueError(
                f"{where(name)} holds {stack.values.dtype}, and environment {first!r} {like.values.dtype}. A "
                "difference in scale would count as an effect, so convert them to one type and one scale."
            )
    total = sum(map(len, stacks.values()))
    return Environments(
        tuple(stacks),
        tuple(map(list(stacks).index, controls)),
        Columns(like.columns, like.columns, layer),
        tuple(stack.values for stack in stacks.values()),
        tuple(np.zeros((len(stack), 1)) for stack in stacks.values()),
        tuple(stack.index for stack in stacks.values()),
        np.arange(total) if places is None else np.concatenate(list(places.values())).argsort(),
    )


def as_stack(rows: Any, place: str, columns: Sequence[Hashable] = (), layer: str | None = None) -> Stack:
    """A table's ``columns`` are matched by name, if any are given. ``place`` names the rows in errors."""
    if isinstance(rows, Stack):
        return rows
    if isinstance(rows, pd.DataFrame | Matrix) or is_matrix(rows) or hasattr(rows, "to_pandas"):
        sheet = rows if isinstance(rows, Matrix) else as_sheet(rows, place, columns or None, layer)
        sheet = select(sheet, columns or list(sheet.columns), place, "Give all rows the same columns.")
        frame = sheet.to_frame(place) if isinstance(sheet, Matrix) else sheet
        return Stack(as_numbers(frame, place), frame.index, tuple(map(plain_name, frame.columns)))
    if isinstance(rows, list | tuple):
        rows = [_as_array(row) for row in rows]
        if odd := [i for i, row in enumerate(rows) if row.shape != rows[0].shape]:
            raise ValueError(
                f"{place} has a first row of the shape {rows[0].shape}, and row {odd[0] + 1} has "
                f"{rows[odd[0]].shape}. Crop or resize them to one shape."
            )
    values = _as_array(rows)
    if values.ndim < 2 or values.dtype.kind not in "biuf":
        raise ValueError(
            f"{place} has the shape {values.shape} and the type {values.dtype}. Pass an array of real numbers, with "
            "the rows along its first axis."
        )
    return Stack(values, pd.RangeIndex(len(values)))


def _as_array(rows: Any) -> np.ndarray:
    if isinstance(rows, torch.Tensor):
        rows = rows.detach().cpu()
        rows = rows.float() if rows.dtype == torch.bfloat16 else rows
    if isinstance(rows, Image.Image) and rows.mode == "P":  # its values are places in a palette
        rows = rows.convert("RGB")
    return np.ma.filled(rows.astype(np.float32), np.nan) if np.ma.is_masked(rows) else np.asarray(rows)


def checked_images(rows: np.ndarray, place: str) -> np.ndarray:
    """The rows as (rows, channels, height, width), if the library's own network can read them."""
    if (images := channels_first(rows)) is None:
        raise ValueError(
            f"{place} has the shape {rows.shape}. Pass a (rows, columns) table, or (rows, height, width) images of at "
            f"least {LEAST_SIDE} pixels a side, with or without channels. For other rows, pass a network as encoder=."
        )
    if rows.dtype.kind == "f" and not all(batch.isfinite().all() for batch in batches(rows)):
        raise ValueError(
            f"{place} has images with pixels that are missing or infinite. Fill those pixels, or drop the images."
        )
    return images
