"""Point estimates of the saturated model, one for each restart, as the steps hand them on."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .._model.flow import Flow
from .._model.terms import Terms
from .laplace.parameters import Parameters
from .layout import Layout


@dataclass(frozen=True)
class Estimate:
    """The restart that fits best comes first. The residual layers are affine here."""

    flow: Flow  # with a copy for each restart
    points: list[Parameters]
    terms: Terms  # those that the points have, with units for each restart
    possible: Terms  # all that the kind of mechanism has
    layout: Layout
    offset_scale: float

    @property
    def allowed(self) -> Terms:
        """The possible terms that need no forbidden edge."""
        return self.possible.within(self.layout.allowed)

    def terms_of(self, restart: int) -> Terms:
        return replace(self.terms, units=self.terms.units[restart])

    def with_terms(self, terms: Terms) -> Self:
        """New ones start at 0."""
        points = [replace(point, curves=terms.taking(self.terms, point.curves)) for point in self.points]
        return replace(self, points=points, terms=replace(terms, units=self.terms.units))

    def select(self, restarts: Tensor) -> Self:
        points, terms = (
            [self.points[r] for r in restarts.tolist()],
            replace(self.terms, units=self.terms.units[restarts]),
        )
        return replace(self, flow=self.flow.select(restarts), points=points, terms=terms)

    def flow_of(self, restart: int) -> Flow:
        return self.flow.select(self.layout.choice.new_tensor([restart])).requires_grad_(False)


def stacked(points: list[Parameters], name: str) -> Tensor:
    return torch.stack([getattr(point, name) for point in points])
