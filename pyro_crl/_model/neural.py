"""Mechanisms whose location, scale and shape are a small network of the parents, as files of format 1 hold them.

A latent that is left alone follows v = μ + σ · noise, where μ, log σ and the noise's shape are

    direct · (parents, 1) + output · silu(middle · (silu(hidden · (parents, 1)), 1))

For a target they are the constants ``intervened``. Every weight has a normal prior.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from .linear import active
from .mechanisms import Kind
from .noise_shapes import GaussianNoise, NoiseShape, SplineNoise
from .pointwise import LOG_SCALE_LIMIT, Pointwise
from .scm import SCM

NOISES: dict[Kind, type[NoiseShape]] = {"location_scale": GaussianNoise, "flow": SplineNoise}
WIDTH = 16  # hidden units, as in files of format 1
SHARED = ("hidden", "middle", "output", "direct")
READING = ("hidden", "direct")  # the weights that are applied to (parents, 1)


class NeuralSCM(SCM):
    """The latents' joint distribution, given every weight. Inside, values are (..., n, rows)."""

    def __init__(
        self, weights: dict[str, Tensor], graph: Tensor, targeted: Tensor, noise: NoiseShape
    ) -> None:
        reads = active(graph)[..., None, :]
        masked = {name: weights[name] * reads if name in READING else weights[name] for name in SHARED}
        # The rows' plate gives every batched site a dimension of size 1, which the products below don't want.
        self.weights = {name: w.squeeze(-4) if w.dim() > 3 else w for name, w in masked.items()}
        self.intervened = weights["intervened"][..., None].squeeze(-4)
        self.targeted = targeted[..., None, None].squeeze(-4)
        self.noise = noise
        shapes = masked["hidden"].shape[:-3], weights["intervened"].shape[:-2], targeted.shape[:-1]
        super().__init__(torch.broadcast_shapes(*shapes), weights["intervened"][..., 0])

    def _law(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each latent's location, log-scale and shape, given the others."""

        def apply(name: str, x: Tensor) -> Tensor:
            return self.weights[name][..., :-1] @ x + self.weights[name][..., -1:]

        parents = latents[..., None, :, :]
        features = silu(apply("middle", silu(apply("hidden", parents))))
        law = torch.where(
            self.targeted, self.intervened, apply("direct", parents) + self.weights["output"] @ features
        )
        return law[..., 0, :], law[..., 1, :].clamp(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT), law[..., 2:, :]

    def to_noise(self, value: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        location, log_scale, shape = self._law(parents.mT)
        normal, log_slope = self.noise((value.mT - location) * (-log_scale).exp(), shape)
        return normal.mT, (log_slope - log_scale).mT

    def from_noise(self, noise: Tensor, parents: Tensor) -> Tensor:
        location, log_scale, shape = self._law(parents.mT)
        return (location + log_scale.exp() * self.noise.inverse(noise.mT, shape)).mT


class Neural(Pointwise):
    """The prior above, for one kind of noise."""

    def __init__(self, kind: Kind, n: int, noise: NoiseShape) -> None:
        size = 2 + noise.size
        shapes = {
            "hidden": (n, WIDTH, n + 1),
            "middle": (n, WIDTH, WIDTH + 1),
            "output": (n, size, WIDTH),
            "direct": (n, size, n + 1),
            "intervened": (n, size),
        }
        super().__init__(kind, shapes)
        self.noise = noise

    def latents(self, parameters: dict[str, Tensor], graph: Tensor, targeted: Tensor) -> NeuralSCM:
        return NeuralSCM(parameters, graph, targeted, self.noise)
