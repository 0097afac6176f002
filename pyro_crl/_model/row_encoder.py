"""A trained network, as the map from a user's rows to their codes."""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._environments.arrays import as_stack, checked_images
from .._environments.images import batches, resized
from .networks import SIDE, CodeMap, ImageNetwork

PROPORTIONS = 0.05  # a tolerance on the ratio of a new image's sides, which shrinking rounds


class AbsentNetwork(nn.Module):
    """Stands for a user's network in a file that was loaded without it, and keeps its weights."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        self.state = state

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self.state


@dataclass(frozen=True)
class RowEncoder:
    """The network and the map to the codes, on the CPU and in evaluation mode.

    Attributes:
        name: that of the class of the user's network; None for the library's own.
        shape: of a row, as the user's network takes it; or else (channels, height, width).
        columns: the names of the columns, if the rows came as tables.
        means: each environment's mean row, as a thumbnail.
        unseen: how many rows the network was not trained on. They alone are the evidence.
    """

    network: nn.Module
    code_map: CodeMap
    name: str | None
    shape: tuple[int, ...]
    columns: tuple[Hashable, ...]
    means: np.ndarray
    unseen: int

    @torch.no_grad()
    def __call__(self, x: Any, layer: str | None = None) -> np.ndarray:
        """The (rows, n) codes of new rows."""
        if isinstance(self.network, AbsentNetwork):
            raise ValueError(f"This needs the fit's network. Use load(path, encoder={self.name}(...)).")
        rows = as_stack(x, "x", self.columns, layer).values
        if isinstance(self.network, ImageNetwork):
            rows = checked_images(rows, "x")
            (channels, *sides), (fitted_channels, height, width) = rows.shape[1:], self.shape
            fits = (
                channels == fitted_channels and abs(sides[0] * width / (sides[1] * height) - 1) < PROPORTIONS
            )
            inputs: Iterable[Tensor] = (resized(batch, SIDE, SIDE) for batch in batches(rows))
        else:
            fits, inputs = rows.shape[1:] == self.shape, batches(rows)
        if not fits:
            raise ValueError(
                f"x has rows of the shape {rows.shape[1:]}, and those that were fitted had {self.shape}. Pass rows "
                "like those, along the first axis."
            )
        codes = [self.code_map(features_of(self.network, batch)) for batch in inputs]
        return torch.cat([torch.zeros(0, self.code_map.projection.shape[1]), *codes]).double().numpy()


def copy_of(network: nn.Module, device: torch.device | str) -> nn.Module:
    """Of a user's network, in single precision and in evaluation mode."""
    try:
        with torch.no_grad():  # or the parameters of a scripted module would depend on the original's
            copied = copy.deepcopy(network).to(device).float().eval()
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The encoder can't be copied ({error}). Run any lazy layers once first, and take weight_norm from "
            "torch.nn.utils.parametrizations."
        ) from error
    for original, parameter in zip(network.parameters(), copied.parameters(), strict=True):
        parameter.requires_grad = original.requires_grad
    return copied


def features_of(network: nn.Module, batch: Tensor) -> Tensor:
    """The network's output, checked."""
    try:
        features = network(batch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # it is the user's code
        raise ValueError(
            f"The encoder fails on a float32 batch of the shape {tuple(batch.shape)}: {error}. It gets the rows as "
            "they were given, so rearrange or rescale them in its first layers."
        ) from error
    if (
        not isinstance(features, Tensor)
        or features.ndim != 2
        or len(features) != len(batch)
        or not features.numel()
    ):
        found = (
            f"the shape {tuple(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
        )
        raise ValueError(
            f"The encoder returns {found} for {len(batch)} rows. It must return one (rows, features) tensor, as it "
            "does if it ends with torch.nn.Flatten()."
        )
    if not features.isfinite().all():
        raise ValueError(
            "The encoder's output is not finite for some rows. Drop any rows with missing values, or "
            "rescale the rows in the encoder's first layer."
        )
    return features.float()
