"""The shape of a mechanism's noise, once its location and scale are taken out.

Values are (..., rows). Their shapes' parameters are (..., size, rows), and zeros give a standard normal.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

BINS = 16  # as in saved files, whose coefficients refer to these knots
BOUND = 3.2  # standard deviations, within which 99.9% of a normal noise term lies
WIDTH = 2 * BOUND / BINS


class NoiseShape(nn.Module, ABC):
    """An increasing map to a standard normal, with ``size`` parameters that may depend on the parents."""

    size: int

    @abstractmethod
    def forward(self, value: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
        """The normal value, and the logarithm of the map's slope."""

    @abstractmethod
    def inverse(self, normal: Tensor, shape: Tensor) -> Tensor: ...


class GaussianNoise(NoiseShape):
    size = 0

    def forward(self, value: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
        return value, value.new_zeros(())

    def inverse(self, normal: Tensor, shape: Tensor) -> Tensor:
        return normal


class SplineNoise(NoiseShape):
    """A quadratic spline with even knots and linear tails. The parameters, smoothed, are its log-slopes."""

    size = BINS + 1
    smoother: Tensor
    integral: Tensor

    def __init__(self) -> None:
        super().__init__()
        steps = torch.arange(BINS + 1.0)
        kernel = torch.exp(-((steps[:, None] - steps) ** 2) / 2)
        self.register_buffer("smoother", 0.5 * kernel / kernel.norm(dim=1, keepdim=True), persistent=False)
        eye = torch.eye(BINS + 1)
        trapezia = torch.ones(BINS + 1, BINS).tril(-1) @ (eye[1:] + eye[:-1]) / 2
        self.register_buffer("integral", trapezia - trapezia[BINS // 2], persistent=False)

    def _table(self, shape: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """The value, in bin widths, and the slope at each knot, for each of the values ``like``."""
        slopes = (shape.mT @ self.smoother.T).clamp(-6, 6).exp()
        size = torch.broadcast_shapes(shape.shape, like[..., None, :].shape)
        return (slopes @ self.integral.T).mT.expand(size), slopes.mT.expand(size)

    def forward(self, value: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = self._table(shape, value)
        place = (value[..., None, :] + BOUND) / WIDTH
        inside = place.clamp(0, BINS)
        k = inside.detach().long().clamp(0, BINS - 1)
        left, t = slopes.gather(-2, k), inside - k
        slope = left.lerp(slopes.gather(-2, k + 1), t)
        normal = values.gather(-2, k) + (left + slope) * t / 2 + slope * (place - inside)
        return WIDTH * normal[..., 0, :], slope[..., 0, :].log()

    def inverse(self, normal: Tensor, shape: Tensor) -> Tensor:
        values, slopes = self._table(shape, normal)
        y = normal[..., None, :] / WIDTH
        inside = y.clamp(values[..., :1, :], values[..., -1:, :])
        k = (values[..., 1:-1, :] < inside).sum(-2, keepdim=True)
        left, rise = slopes.gather(-2, k), inside - values.gather(-2, k)
        slope = (left**2 + 2 * (slopes.gather(-2, k + 1) - left) * rise).clamp(min=1e-12).sqrt()
        return (k + 2 * rise / (left + slope) + (y - inside) / slope)[..., 0, :] * WIDTH - BOUND
