"""The network of a fit of images, or of a user's encoder, as a part of the header and named tensors."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..._model.networks import CodeMap, ImageNetwork
from ..._model.row_encoder import AbsentNetwork, RowEncoder, copy_of

NETWORK, CODE_MAP, MEANS = "network.", "code_map.", "mean_rows"


def to_contents(encoder: RowEncoder | None) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    if encoder is None:
        return None, {}
    tensors = {
        prefix + name: value
        for prefix, module in ((NETWORK, encoder.network), (CODE_MAP, encoder.code_map))
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor)
    }
    header = {
        "name": encoder.name,
        "shape": encoder.shape,
        "columns": encoder.columns,
        "unseen": encoder.unseen,
    }
    return header, tensors | {MEANS: torch.from_numpy(encoder.means)}


def from_contents(
    header: dict[str, Any] | None,
    columns: tuple[Hashable, ...],
    tensors: dict[str, Tensor],
    given: nn.Module | None,
) -> RowEncoder | None:
    """``columns`` are the header's, as names. ``given`` is the user's network, of which a copy gets the weights."""
    if given is not None and (header is None or header["name"] is None):
        raise ValueError("This fit has no network of your own. Leave out encoder=.")
    if header is None:
        return None
    weights, code_weights = (
        {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        for prefix in (NETWORK, CODE_MAP)
    )
    code_map = CodeMap(code_weights["hidden.weight"].shape[1], *code_weights["projection"].shape)
    code_map.load_state_dict(code_weights)
    network: nn.Module
    if header["name"] is not None and given is None:
        network = AbsentNetwork(weights)
    else:
        remedy = f"This fit has an encoder of the class {header['name']}. Pass one that is built as it was for infer()."
        if given is not None and (not isinstance(given, nn.Module) or type(given).__name__ != header["name"]):
            raise ValueError(remedy)
        network = ImageNetwork(header["shape"][0]) if given is None else copy_of(given, "cpu")
        extra = {name: value for name, value in network.state_dict().items() if not isinstance(value, Tensor)}
        try:
            network.load_state_dict(weights | extra)
        except RuntimeError as error:
            raise ValueError(f"{remedy} {error}") from error
    return RowEncoder(
        network.eval(),
        code_map.eval(),
        header["name"],
        tuple(header["shape"]),
        columns,
        tensors[MEANS].numpy(),
        header["unseen"],
    )
