"""Mechanisms whose location, scale and shape are a small network of the parents.

A latent that is left alone follows v = μ + σ · noise, where μ, log σ and the noise's shape are

    direct · (parents, 1) + output · silu(middle · (silu(hidden · (parents, 1)), 1))

For a target they are the constants ``intervened``. Every weight has a normal prior.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .linear import active
from .mechanisms import Family, MechanismGuide, Mechanisms, by_environment
from .noise import Noise
from .scm import SCM

WIDTH = 16
SCALES = {"hidden": 1.0, "middle": 0.5, "output": 0.25, "direct": 2.0, "intervened": 3.0}  # of the prior
SHARED = ("hidden", "middle", "output", "direct")
LOG_SCALE_LIMIT = 8.0


class NeuralSCM(SCM):
    """The latents' joint distribution, given every weight. Inside, values are (..., n, rows)."""

    def __init__(self, weights: dict[str, Tensor], graph: Tensor, targeted: Tensor, noise: Noise) -> None:
        reads = active(graph)[..., None, :]
        masked = {
            name: weights[name] * reads if name in ("hidden", "direct") else weights[name] for name in SHARED
        }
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


class Neural(Mechanisms):
    """The prior above, for one kind of noise."""

    zero: Tensor

    def __init__(self, name: Family, n: int, noise: Noise) -> None:
        super().__init__()
        self.name, self.noise = name, noise
        size = 2 + noise.size
        self.shapes = {
            "hidden": (n, WIDTH, n + 1),
            "middle": (n, WIDTH, WIDTH + 1),
            "output": (n, size, WIDTH),
            "direct": (n, size, n + 1),
            "intervened": (n, size),
        }
        self.register_buffer("zero", torch.zeros(()), persistent=False)

    def _sample(self, name: str) -> Tensor:
        return pyro.sample(name, dist.Normal(self.zero, SCALES[name]).expand(self.shapes[name]).to_event())

    def base(self, graph: Tensor) -> dict[str, Tensor]:
        return {name: self._sample(name) for name in SHARED}

    def intervened(self, targeted: Tensor) -> dict[str, Tensor]:
        return {"intervened": self._sample("intervened")}

    def latents(self, parameters: dict[str, Tensor], graph: Tensor, targeted: Tensor) -> NeuralSCM:
        return NeuralSCM(parameters, graph, targeted, self.noise)

    def guide(self, copies: int, n_environments: int) -> "NeuralGuide":
        """All copies start alike, so that they come to differ by their graph and not by their luck."""
        weights = {name: torch.zeros(copies, *self.shapes[name]) for name in SHARED}
        weights["hidden"] += 0.7 * torch.randn(self.shapes["hidden"])
        weights["middle"] += 0.3 * torch.randn(self.shapes["middle"])
        weights["intervened"] = torch.zeros(copies, n_environments, *self.shapes["intervened"])
        return NeuralGuide(weights).to(self.zero)


class NeuralGuide(MechanismGuide):
    """A point estimate of every weight."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterDict(
            {name: nn.Parameter(w.detach().clone()) for name, w in weights.items()}
        )

    def centre(self, copy: Tensor, environment: Tensor) -> dict[str, Tensor]:
        shared = {name: self.weights[name][copy] for name in SHARED}
        return shared | {"intervened": self.weights["intervened"][copy, environment]}

    def base(self, copy: Tensor, graph: Tensor) -> None:
        for name in SHARED:
            pyro.sample(name, dist.Delta(self.weights[name][copy], event_dim=3))

    def intervened(self, copy: Tensor, targeted: Tensor) -> None:
        pyro.sample("intervened", dist.Delta(by_environment(self.weights["intervened"], copy), event_dim=2))

    def penalty(self) -> Tensor:
        """The negative log-prior of all copies, up to a constant."""
        return torch.stack([(w / SCALES[name]).square().sum() / 2 for name, w in self.weights.items()]).sum()

    @torch.no_grad()
    def prune(self, graphs: Tensor) -> None:
        """Zero the weights that each copy's graph leaves unused."""
        for name in ("hidden", "direct"):
            self.weights[name] *= active(graphs)[..., None, :]

    @torch.no_grad()
    def rescale(self, graphs: Tensor, scale: Tensor, shift: Tensor) -> None:
        """Describe the latents scale · v + shift instead of v, for (copies, n) values with scale > 0."""
        self.prune(graphs)
        weights = self.weights
        for name in ("hidden", "direct"):
            weights[name][..., :-1] /= scale[:, None, None]
            weights[name][..., -1] -= (weights[name][..., :-1] * shift[:, None, None]).sum(-1)
        for name in ("direct", "output"):
            weights[name][:, :, 0] *= scale[..., None]
        weights["intervened"][..., 0] *= scale[:, None]
        offset = torch.stack([shift, scale.log()], -1)
        weights["direct"][:, :, :2, -1] += offset
        weights["intervened"][..., :2] += offset[:, None]
