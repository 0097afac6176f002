"""Point estimates of the saturated model, one for each restart, as the steps hand them on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._model.flow import Flow
from .laplace.parameters import Parameters
from .layout import Layout


@dataclass(frozen=True)
class Estimate:
    """The restart that fits best comes first. The residual layers are affine here."""

    flow: Flow  # with a copy for each restart
    points: list[Parameters]
    layout: Layout
    offset_scale: float

    def flow_of(self, restart: int) -> Flow:
        return self.flow.select(self.layout.choice.new_tensor([restart])).requires_grad_(False)


def stacked(points: list[Parameters], name: str) -> Tensor:
    return torch.stack([getattr(point, name) for point in points])
