"""From the user's d columns to the n standardised coordinates that a square flow needs."""

import torch
from torch import Tensor, nn

from .perceptron import WIDTH, Perceptron


class Reduction(nn.Module):
    """Standardises n of the columns. Any others are linear functions of those."""

    mean: Tensor
    scale: Tensor
    down: Tensor
    up: Tensor

    def __init__(self, d: int, n: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(d))
        self.register_buffer("scale", torch.ones(d))
        self.register_buffer("down", torch.eye(d, n))
        self.register_buffer("up", torch.eye(n, d))

    def standardise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale

    def encode(self, standard: Tensor) -> Tensor:
        """(..., d) standardised rows to (..., n) codes."""
        return standard @ self.down

    def decode(self, code: Tensor) -> Tensor:
        return code @ self.up


class Autoencoder(Reduction):
    """Linear maps corrected by two networks, for rows that lie on a curved n-dimensional surface.

    ``depth`` is the number of the encoder's hidden layers. With one, it folds a strongly curved surface over itself.
    """

    def __init__(self, d: int, n: int, depth: int = 2) -> None:
        super().__init__(d, n)
        self.encoder = Perceptron(d, *[WIDTH] * depth, n)
        self.decoder = Perceptron(n, *[WIDTH] * (depth + 1), d)

    def encode(self, standard: Tensor) -> Tensor:
        return super().encode(standard) + self.encoder(standard)

    def decode(self, code: Tensor) -> Tensor:
        return super().decode(code) + self.decoder(code)
