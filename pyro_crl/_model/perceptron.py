"""The small network that corrects a linear map."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .maps import affine

WIDTH = 64  # hidden units; a budget, above the most latents
ROWS_AT_ONCE = 1 << 15  # bounds the memory of the hidden layers


class Perceptron(nn.Module):
    """It starts at zero. Its matrices are a batch of one, as the optimiser expects."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        matrices = [torch.randn(1, b, a + 1) / a**0.5 for a, b in zip(sizes, sizes[1:], strict=False)]
        matrices[-1].zero_()
        self.matrices = nn.ParameterList(matrices)

    def forward(self, x: Tensor) -> Tensor:
        parts = [
            self._apply_layers(part) for part in x.reshape(1, -1, x.shape[-1]).mT.split(ROWS_AT_ONCE, -1)
        ]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return y.mT.reshape(*x.shape[:-1], y.shape[1])

    def _apply_layers(self, x: Tensor) -> Tensor:
        first, *rest = self.matrices
        h = affine(first, x)
        for matrix in rest:
            h = affine(matrix, silu(h))
        return h
