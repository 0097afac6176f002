"""What mechanisms share whose weights have normal priors and are fitted as point estimates.

Each has a site ``direct``, whose first two rows are linear in (parents, 1) and add to a latent's location and
log-scale; and a site ``intervened``, whose first two entries are those of a target.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from .mechanisms import Family, Kind, MechanismGuide, by_environment
from .sites import PriorHook, Sites, sample

# Of the prior; any other weight has a scale of 1.
SCALES = {"middle": 0.5, "output": 0.25, "direct": 2.0, "intervened": 3.0, "units": 0.1}
LOG_SCALE_LIMIT = 8.0  # keeps a scale and its inverse square finite in single precision


class PointGuide(MechanismGuide):
    """A point estimate of every weight."""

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


class Pointwise(Family):
    """``shapes`` has those of the sites."""

    zero: Tensor

    def __init__(self, kind: Kind, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.kind, self.shapes = kind, shapes
        self.register_buffer("zero", torch.zeros(()), persistent=False)

    def _sample(self, prior: PriorHook, name: str) -> Tensor:
        shape = self.shapes[name]
        return sample(prior, name, dist.Normal(self.zero, SCALES.get(name, 1)).expand(shape), len(shape))

    def base(self, prior: PriorHook) -> Sites:
        return {name: self._sample(prior, name) for name in self.shapes if name != "intervened"}

    def intervened(self, prior: PriorHook) -> Sites:
        return {"intervened": self._sample(prior, "intervened")}

    def guide(self, copies: int, n_environments: int) -> PointGuide:
        weights = {name: torch.zeros(copies, *shape) for name, shape in self.shapes.items()}
        weights["intervened"] = torch.zeros(copies, n_environments, *self.shapes["intervened"])
        return PointGuide(weights).to(self.zero)
