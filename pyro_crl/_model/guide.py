"""The guide of a fitted model, and the density of rows at its centre."""

import torch
from torch import Tensor, nn

from .announcing import announce
from .mechanisms import MechanismGuide
from .program import Model, rows_plate, sample_graph


class Guide(nn.Module):
    """q(graph) q(targets) q(mechanisms | graph, targets), with the same arguments as its model.

    The graphs' weights are a buffer, not a parameter: trained by gradient, an early leader would starve the
    flows of the other graphs. They start uniform, as do those of the candidate targets.
    """

    graph_logits: Tensor
    target_logits: Tensor

    def __init__(self, model: Model, mechanisms: MechanismGuide) -> None:
        super().__init__()
        self._model = (model,)  # in a tuple, so that its parameters do not become the guide's
        self._mechanisms = mechanisms
        self.register_buffer("graph_logits", torch.zeros_like(model._log_prior))
        self.register_buffer("target_logits", torch.zeros_like(model._target_log_prior))

    def forward(self, x: Tensor | None = None, sizes: Tensor | None = None, *, rows: int = 1) -> None:
        announce("guide", self)
        (model,) = self._model
        index = sample_graph(self.graph_logits)
        self._mechanisms.base(index, model._acting(index))
        with model._environments() as environments:
            self._mechanisms.intervened(index, model._sample_targets(self.target_logits, environments))
            x, sizes = model._checked(x, sizes)
            if x is not None:
                with rows_plate(x.shape[1], sizes, x.device):
                    model._observation.guess(x, index)


def log_density(model: Model, guide: Guide, x: Tensor, environment: int, graphs: Tensor) -> Tensor:
    """The (K, rows) log-density of one environment's rows under K graph indices.

    It takes the guide's centre, and the environment's first candidate.
    """
    index = graphs[:, None, None]
    sites = model._undrifted(
        guide._mechanisms.centre(index, graphs.new_full((1, 1), environment)), environment
    )
    latents = model._latents(sites, model._acting(index), model.targets[environment, None, :1])
    return model._observation.log_density(latents, index, x, environment)
