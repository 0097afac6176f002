"""The last layer of the mixing, which is linear in its weights so that the flow's error can be integrated out.

    z = Θ φ(y),    φ(y) = (y, 1, cos(Ω y + b))

y is the flow's output. The cosines are random features of a Gaussian process with a squared-exponential kernel.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from .graphs import MAX_FULL

# The Gaussian process, in standard deviations of the latents over all rows. A third of this amplitude, or twice this
# length, lets a flow's error pass for an edge.
LENGTH = 1.5  # at n = 2; it grows with the distance between rows, as √n
FEATURES_A_LATENT, MOST_WEIGHTS = 30, 1500  # a budget: the cost is cubic in the number of weights
# Nats that a row loses where the map to its noise terms may not be invertible. It stands for a density of 0, and is
# finite so that a line search can compare such points.
FOLD_PENALTY = 30.0
NEWTON_STEPS = 20  # of the inverse; a budget


def random_frequencies(standardising: Tensor, count: int | None = None) -> Tensor:
    """[Ω, b] as (K, n + 1), given the (n, n + 1) affine map from y to roughly standardised latents."""
    n = len(standardising)
    if count is None:  # beyond MAX_FULL, the budget's few cosines would hardly touch a flow's error
        count = min(FEATURES_A_LATENT * n, MOST_WEIGHTS // n) if n <= MAX_FULL else 0
    frequencies = torch.randn(count, n).to(standardising) @ standardising / (LENGTH * math.sqrt(n / 2))
    return frequencies + pad(2 * math.pi * torch.rand(count, 1).to(standardising), (n, 0))


def amplitude_scales(amplitudes: Tensor, count: int) -> Tensor:
    """The (n, K) prior scale of the cosines' weights, which together move each latent by this much."""
    return (amplitudes * math.sqrt(2 / max(count, 1)))[:, None].expand(-1, count)


@dataclass(frozen=True)
class Residual:
    """The layer z = affine · (y, 1) + gain · weights · cos(Ω y + b), at (..., rows, n) values ``y``.

    ``affine`` is (..., n, n + 1), ``gain`` is (..., n, n), ``weights`` is (n, K), and ``frequencies`` is [Ω, b].
    """

    affine: Tensor
    gain: Tensor
    weights: Tensor
    frequencies: Tensor
    y: Tensor

    @cached_property
    def _angles(self) -> Tensor:
        return pad(self.y, (0, 1), value=1.0) @ self.frequencies.T

    @cached_property
    def latents(self) -> Tensor:
        straight = pad(self.y, (0, 1), value=1.0) @ self.affine.mT
        return (
            straight + self._angles.cos() @ self.weights.mT @ self.gain.mT
            if len(self.frequencies)
            else straight
        )

    @cached_property
    def jacobian(self) -> Tensor:
        """(..., rows, n, n), or with one row if the layer is affine."""
        linear = self.affine[..., None, :, :-1]
        if not len(self.frequencies):
            return linear
        return linear - self.gain @ (
            self._angles.sin()[..., None, :] * self.weights @ self.frequencies[:, :-1]
        )

    def log_det(self) -> Tensor:
        return torch.linalg.slogdet(self.jacobian)[1].expand(self.latents.shape[:-1])

    def folds(self) -> Tensor:
        """Whether the cosines turn some direction of the linear part by a right angle or more, at each row.

        A map that does so nowhere is one to one. A determinant of one sign is not enough, as the map could wind.
        """
        relative = self.jacobian.detach() @ self.affine[..., None, :, :-1].detach().inverse()
        return torch.linalg.cholesky_ex(relative + relative.mT)[1] > 0


def invert(layer: Residual, z: Tensor) -> Tensor:
    """The y that has these latents, by Newton's method from the affine part's answer."""
    y = (z - layer.affine[..., None, :, -1]) @ layer.affine[..., :-1].inverse().mT
    if not len(layer.frequencies):
        return y
    length, live = torch.ones_like(y[..., :1]), torch.arange(y.shape[-2], device=y.device)
    layer = replace(layer, y=y.clone())
    error, jacobian = z - layer.latents, layer.jacobian
    for _ in range(NEWTON_STEPS):
        left = error.abs().amax(-1).view(-1, len(live)).amax(0) > 1e3 * torch.finfo(z.dtype).eps
        live, error, length, jacobian = (
            live[left],
            error[..., left, :],
            length[..., left, :],
            jacobian[..., left, :, :],
        )
        if not len(live):
            break
        trial = y[..., live, :] + length * torch.linalg.solve_ex(jacobian, error[..., None])[0][..., 0]
        layer = replace(layer, y=trial)
        missed = z[..., live, :] - layer.latents
        closer = missed.norm(dim=-1, keepdim=True) <= error.norm(dim=-1, keepdim=True)
        y[..., live, :] = torch.where(closer, trial, y[..., live, :])
        length, error = (
            torch.where(closer, (2 * length).clamp(max=1), length / 4),
            torch.where(closer, missed, error),
        )
        jacobian = torch.where(closer[..., None], layer.jacobian, jacobian)
    return y
