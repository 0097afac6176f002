"""Row indices as bytes."""

import base64
import io
import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd
import torch
from torch import Tensor


def pack(index: pd.Index) -> Tensor:
    return torch.from_numpy(np.frombuffer(_to_parquet(index), np.uint8).copy())


def unpack(data: Tensor, names: tuple[Hashable, ...]) -> pd.Index:
    return _from_parquet(data.numpy().tobytes()).set_names(list(names))


def _to_parquet(index: pd.Index) -> bytes:
    """A table with a column for each level.

    Parquet keeps only categories that are text. So a categorical level is its codes, and the table's attributes hold
    its categories, as such a table themselves.
    """
    levels, attributes = {}, {}
    for i in range(index.nlevels):
        level = _storable(index.get_level_values(i))
        if isinstance(level, pd.CategoricalIndex):
            categories = base64.b64encode(_to_parquet(level.categories)).decode()
            attributes[str(i)] = {"categories": categories, "ordered": bool(level.ordered)}
            level = level.codes
        levels[str(i)] = level
    table = pd.DataFrame(levels)
    table.attrs = attributes
    return table.to_parquet()


def _storable(level: pd.Index) -> pd.Index:
    """Labels that Parquet would refuse or alter become text."""
    kinds = level.categories if isinstance(level, pd.CategoricalIndex) else level
    exotic = kinds.dtype == object or kinds.inferred_type in ("interval", "complex")
    if kinds.inferred_type == "string" or not exotic:
        return level
    warnings.warn(f"Row labels such as {level[0]!r} are saved as text.", stacklevel=3)
    return pd.Index([str(label) for label in level])


def _from_parquet(data: bytes) -> pd.Index:
    table = pd.read_parquet(io.BytesIO(data))
    for name, own in list(table.attrs.items()):
        categories = _from_parquet(base64.b64decode(own["categories"])).rename(None)
        table[name] = pd.Categorical.from_codes(table[name], categories, own["ordered"])
    return table.set_index(list(table.columns)).index
