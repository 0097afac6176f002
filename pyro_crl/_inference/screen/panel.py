"""The environments of a screen on which its surface is fitted and its graph is weighed.

Each environment's drift limits what it can say, so a few clear experiments on each latent hold most of the evidence.
Rows without an intervention are pooled. The cost of those steps then does not grow with the screen.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..._environments.records import Environments
from ..layout import Layout
from ..rows import Rows
from .survey import SURE, Survey

EXPERIMENTS, LEAST_EXPERIMENTS = 32, 2  # a budget: in all, and for each latent
ROWS, USUAL_ROWS = 4000, 12_000  # likewise, of an experiment and of the pooled controls
CHECKED_VALUES, CHECKED_ROWS = 1 << 24, 2000  # likewise: in all, and of an environment


@dataclass(frozen=True)
class Panel:
    """Its environments, in rising order, and the shuffled places of the rows of each."""

    environments: Tensor
    members: list[Tensor]

    @classmethod
    def of(cls, survey: Survey, layout: Layout, probs: Tensor, controls: Tensor) -> Self:
        environment, anchors = survey.table.environment, layout.anchors
        merit = layout.targets * (survey.clarity.to(probs) * (probs.amax(1) > SURE))[:, None]
        sizes, best = merit.topk(min(len(merit), max(LEAST_EXPERIMENTS, EXPERIMENTS // max(layout.n, 1))), 0)
        chosen = torch.cat(
            [best[sizes > 0], anchors[anchors >= 0], best.new_tensor([layout.observational])]
        ).unique()

        def rows(environments: Tensor) -> Tensor:
            places = environments[environment].nonzero()[:, 0]
            return places[torch.randperm(len(places), device=places.device)]

        everyone, idle = torch.arange(len(probs), device=probs.device), (probs[:, 0] > SURE) & ~controls
        usual = torch.cat([rows(controls), rows(idle)])[:USUAL_ROWS]
        members = [
            usual if e == layout.observational else rows(everyone == e)[:ROWS] for e in chosen.tolist()
        ]
        return cls(chosen, members)

    def checked_rows(self, data: Environments) -> Rows:
        """A sample of these environments and of the first others, with what is known of each row.

        Every other environment has one row. So few parameters fit each row that all count as held out.
        """
        own, tables = self.environments.tolist(), []
        checked = list(dict.fromkeys([*own, *range(len(data.names))]))[: max(len(own), EXPERIMENTS + 1)]
        count = min(CHECKED_ROWS, CHECKED_VALUES // len(data.columns.fitted) // len(checked))
        for e in range(len(data.names)):
            rows = torch.randperm(len(data.values[e]))[: count if e in checked else 1].sort().values
            tables.append(torch.as_tensor(np.hstack(data.measured(e)[rows.numpy()]), dtype=torch.float32))
        environment = torch.repeat_interleave(torch.tensor([len(x) for x in tables]))
        return Rows(torch.cat(tables), environment, environment >= 0)
