"""Row indices as bytes."""

import io
import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd
import torch
from torch import Tensor


def pack(index: pd.Index) -> Tensor:
    """A row index as the bytes of a Parquet table, with a column for each level."""
    levels = {str(i): _storable(index.get_level_values(i)) for i in range(index.nlevels)}
    return torch.from_numpy(np.frombuffer(pd.DataFrame(levels).to_parquet(), np.uint8).copy())


def _storable(level: pd.Index) -> pd.Index:
    """Labels that Parquet would refuse or alter become text."""
    kinds = level.categories if isinstance(level, pd.CategoricalIndex) else level
    if kinds.inferred_type == "string" or not (kinds.dtype == object or kinds.inferred_type == "interval"):
        return level
    warnings.warn(f"Row labels such as {level[0]!r} are saved as text.", stacklevel=2)
    return pd.Index([str(label) for label in level])


def unpack(data: Tensor, names: tuple[Hashable, ...]) -> pd.Index:
    table = pd.read_parquet(io.BytesIO(data.numpy().tobytes()))
    return table.set_index(list(table.columns)).index.set_names(list(names))
