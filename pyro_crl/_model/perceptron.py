"""The small network that corrects a linear map."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .layers import affine

WIDTH = 64


class Perceptron(nn.Module):
    """It starts at zero. Its matrices are a batch of one, as the optimiser expects."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        matrices = [torch.randn(1, b, a + 1) / a**0.5 for a, b in zip(sizes, sizes[1:], strict=False)]
        matrices[-1].zero_()
        self.matrices = nn.ParameterList(matrices)

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.matrices
        h = affine(first, x.reshape(1, -1, x.shape[-1]).mT)
        for matrix in rest:
            h = affine(matrix, silu(h))
        return h.mT.reshape(*x.shape[:-1], h.shape[1])
