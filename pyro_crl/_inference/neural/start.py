"""What the rounds set out from."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..._model.flow import Flow
from ..initialise.targets import cover_targets, find_targets
from ..layout import Layout
from ..moments import Moments, measure
from ..rows import Rows
from .evidence import EXAGGERATION, find_temperature


@dataclass(frozen=True)
class Start:
    """A batch of flows, measured; each restart's best copy, with a rough head; and the targets."""

    flow: Flow
    moments: Moments
    kept: Tensor  # the rows behind the moments
    leading: Tensor
    heads: Tensor
    layout: Layout
    temperature: float

    @classmethod
    def of(cls, flow: Flow, rows: Rows, layout: Layout) -> Self:
        """Find the targets on the warm flows, one a restart."""
        moments, kept = measure(flow, rows)
        leading = torch.arange(flow.copies, device=kept.device)
        temperature = temperature_of(flow, leading, moments, rows[kept])
        layout, heads = find_targets(moments, layout, EXAGGERATION * temperature)
        return cls(flow, moments, kept, leading, heads, layout, temperature)

    def first(self) -> Self:
        """The best restart alone."""
        return replace(self, leading=self.leading[:1], heads=self.heads[:1])

    def covering(self) -> Self | None:
        """The same with every latent targeted, if one is not and environments that share another can spare one."""
        found = cover_targets(self.moments[self.leading], self.layout, EXAGGERATION * self.temperature)
        return found and replace(self, layout=found[0], heads=found[1])


@torch.no_grad()
def temperature_of(flow: Flow, copies: Tensor, moments: Moments, rows: Rows) -> float:
    return find_temperature(moments[copies].log_densities(flow, rows, copies), rows.temperature)
