"""The layouts in which images come, and how to bring them to one size."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

LEAST_SIDE = 8  # pixels. Rows with a shorter side are more likely the traces of a few sensors
THUMBNAIL = 64  # the most pixels along a side of an image that is read from a file, or drawn in a plot
VALUES_AT_ONCE, ROWS_AT_ONCE = 1 << 22, 256  # bound the memory of a pass over all rows


def channels_first(rows: np.ndarray) -> np.ndarray | None:
    """A (rows, channels, height, width) view, or None if the rows are no images.

    Of three axes in a row, the shorter of the first and the last holds the channels.
    """
    if rows.ndim not in (3, 4):
        return None
    if rows.ndim == 3:
        rows = rows[:, None]
    elif rows.shape[3] <= rows.shape[1]:
        rows = rows.transpose(0, 3, 1, 2)
    return rows if min(rows.shape[2:]) >= LEAST_SIDE else None


def as_floats(rows: np.ndarray) -> Tensor:
    """A float32 copy."""
    return torch.from_numpy(rows.astype(np.float32, order="C"))


def batch_size(rows: np.ndarray) -> int:
    return min(ROWS_AT_ONCE, max(1, VALUES_AT_ONCE // max(1, int(np.prod(rows.shape[1:])))))


def batches(rows: np.ndarray) -> Iterator[Tensor]:
    """A few rows at a time, as float32."""
    size = batch_size(rows)
    return (as_floats(rows[start : start + size]) for start in range(0, len(rows), size))


def resized(images: Tensor, height: int, width: int) -> Tensor:
    return interpolate(images, (height, width), mode="bilinear", antialias=True)


def thumbnail_size(height: int, width: int) -> tuple[int, int]:
    """The same proportions within ``THUMBNAIL`` pixels, unless that would make a side too short."""
    factor = min(1, max(THUMBNAIL / max(height, width), LEAST_SIDE / min(height, width)))
    return round(height * factor), round(width * factor)


def thumbnails(rows: np.ndarray) -> np.ndarray:
    """Small (rows, channels, height, width) copies of a few images. Other rows are flattened to (rows, values)."""
    if (images := channels_first(rows)) is None:
        return rows.reshape(len(rows), -1).astype(np.float32)
    return resized(as_floats(images), *thumbnail_size(*images.shape[2:])).numpy()
