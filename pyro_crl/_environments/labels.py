"""Columns that label the rows, and measure nothing."""

import warnings
from collections.abc import Hashable
from typing import Literal

import numpy as np
import pandas as pd

from . import counts
from .tables import glance, listing


def without_labels(
    frames: dict[Hashable, pd.DataFrame], counted: bool | Literal["auto"]
) -> dict[Hashable, pd.DataFrame]:
    """Drop what is constant within every environment. Among counts, drop text too, but keep columns of zeros."""
    first = next(iter(frames.values()))
    constant = np.array([_constant(frame) for frame in frames.values()])
    blank = np.array([_blank(frame) for frame in frames.values()])  # a control often has no drug or dose
    is_label, is_text = (constant | blank).all(0) & constant.any(0), np.zeros(first.shape[1], bool)
    numeric = np.logical_and.reduce([_plain(frame) for frame in frames.values()])
    if counted == "auto":
        some = [
            frame.iloc[:: 1 + len(frames) * len(frame) // counts.GLANCED_ROWS] for frame in frames.values()
        ]
        counted = counts.look_like_counts(
            np.concatenate([x.loc[:, numeric & ~is_label].to_numpy(float) for x in some])
        )
    if counted:
        is_label &= ~np.logical_and.reduce([frame.iloc[0].isin([0]).to_numpy() for frame in frames.values()])
        for place in np.flatnonzero(~numeric & ~is_label):
            cells = np.concatenate(
                [glance(frame.iloc[:, place].to_numpy(object)) for frame in frames.values()]
            )
            is_text[place] = pd.to_numeric(pd.Series(cells).astype(str), errors="coerce").isna().mean() > 0.9
    for dropped, reason in ((is_label, "constant within every environment"), (is_text, "text among counts")):
        if dropped.any():
            warnings.warn(
                f"Dropped as labels, being {reason}: {listing(first.columns[dropped])}.", stacklevel=6
            )
    kept = ~is_label & ~is_text
    return frames if kept.all() else {name: frame.loc[:, kept] for name, frame in frames.items()}


def _plain(frame: pd.DataFrame) -> np.ndarray:
    return np.array([isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes], bool)


def _constant(frame: pd.DataFrame) -> np.ndarray:
    """Which columns hold one value throughout. A missing value is not a value."""
    constant = frame.iloc[0].notna().to_numpy() & ~frame.iloc[0].isin([np.inf, -np.inf]).to_numpy()
    plain = _plain(frame)
    numbers = frame.loc[:, plain].to_numpy()
    constant[plain] &= (numbers == numbers[0]).all(0)
    for place in np.flatnonzero(constant & ~plain):
        constant[place] = frame.iloc[:, place].astype(str).nunique(dropna=False) == 1
    return constant


def _blank(frame: pd.DataFrame) -> np.ndarray:
    blank = frame.iloc[0].isna().to_numpy(copy=True)
    blank[blank] = frame.loc[:, blank].isna().all().to_numpy()
    return blank
