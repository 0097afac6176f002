"""What mechanisms share whose weights have normal priors and are fitted as point estimates.

Each has a site ``direct``, whose first two rows are linear in (parents, 1) and add to a latent's location and
log-scale; and a site ``intervened``, whose first two entries are those of a target.
"""

from typing import ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from .linear import active
from .mechanisms import Family, Kind, MechanismGuide, by_environment

# Of the prior; any other weight has a scale of 1.
SCALES = {"middle": 0.5, "output": 0.25, "direct": 2.0, "intervened": 3.0, "units": 0.1}
LOG_SCALE_LIMIT = 8.0


class PointGuide(MechanismGuide):
    """A point estimate of every weight."""

    reading: ClassVar[tuple[str, ...]] = ("direct",)  # the weights that are applied to (parents, 1)
    writing: ClassVar[tuple[str, ...]] = ("direct",)  # those whose first row adds to the location

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterDict(
            {name: nn.Parameter(w.detach().clone()) for name, w in weights.items()}
        )
        self.shared = [name for name in weights if name != "intervened"]

    def centre(self, copy: Tensor, environment: Tensor) -> dict[str, Tensor]:
        shared = {name: self.weights[name][copy] for name in self.shared}
        return shared | {"intervened": self.weights["intervened"][copy, environment]}

    def base(self, copy: Tensor, graph: Tensor) -> None:
        for name in self.shared:
            pyro.sample(name, dist.Delta(self.weights[name][copy], event_dim=3))

    def intervened(self, copy: Tensor, targeted: Tensor) -> None:
        pyro.sample("intervened", dist.Delta(by_environment(self.weights["intervened"], copy), event_dim=2))

    def penalty(self) -> Tensor:
        """The negative log-prior of all copies, up to a constant."""
        return torch.stack(
            [(w / SCALES.get(name, 1)).square().sum() / 2 for name, w in self.weights.items()]
        ).sum()

    @torch.no_grad()
    def prune(self, graphs: Tensor) -> None:
        """Zero the weights that each copy's graph leaves unused."""
        for name in self.reading:
            self.weights[name] *= active(graphs)[..., None, :]

    @torch.no_grad()
    def rescale(self, graphs: Tensor, scale: Tensor, shift: Tensor) -> None:
        """Describe the latents scale · v + shift instead of v, for (copies, n) values with scale > 0."""
        self.prune(graphs)
        weights = self.weights
        for name in self.reading:
            weights[name][..., :-1] /= scale[:, None, None]
            weights[name][..., -1] -= (weights[name][..., :-1] * shift[:, None, None]).sum(-1)
        for name in self.writing:
            weights[name][:, :, 0] *= scale[..., None]
        weights["intervened"][..., 0] *= scale[:, None]
        offset = torch.stack([shift, scale.log()], -1)
        weights["direct"][:, :, :2, -1] += offset
        weights["intervened"][..., :2] += offset[:, None]


class Pointwise(Family):
    """``shapes`` has those of the sites. ``starts`` has the scale of any that start at random, and not at 0."""

    zero: Tensor
    estimate: ClassVar[type[PointGuide]]

    def __init__(self, kind: Kind, shapes: dict[str, tuple[int, ...]], starts: dict[str, float]) -> None:
        super().__init__()
        self.kind, self.shapes, self.starts = kind, shapes, starts
        self.register_buffer("zero", torch.zeros(()), persistent=False)

    def _sample(self, name: str) -> Tensor:
        return pyro.sample(
            name, dist.Normal(self.zero, SCALES.get(name, 1)).expand(self.shapes[name]).to_event()
        )

    def base(self) -> dict[str, Tensor]:
        return {name: self._sample(name) for name in self.shapes if name != "intervened"}

    def intervened(self) -> dict[str, Tensor]:
        return {"intervened": self._sample("intervened")}

    def guide(self, copies: int, n_environments: int) -> PointGuide:
        """All copies start alike, so that they come to differ by their graph and not by their luck."""
        weights = {name: torch.zeros(copies, *shape) for name, shape in self.shapes.items()}
        weights["intervened"] = torch.zeros(copies, n_environments, *self.shapes["intervened"])
        for name, scale in self.starts.items():
            weights[name] += scale * torch.randn(self.shapes[name])
        return self.estimate(weights).to(self.zero)
