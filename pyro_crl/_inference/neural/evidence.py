"""From fitted hypotheses to probabilities.

Flows are point estimates, and imperfect ones. Their error moves a graph's ELBO by more than the ELBO allows
for, so the likelihood is tempered by how much independent restarts disagree.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..._model.graphs import MAX_LISTED
from ..program import NEGLIGIBLE, pool
from ..training import Diverged

DISAGREEMENT_A_DEGREE = 10.0  # nats of standard error between restarts, for each unit of temperature
EXAGGERATION = 4.0  # roughly how much a frozen flow overstates what an edge or a target is worth
SURPRISE = 0.9  # how probable a change to a large graph must be, to call for another round


@dataclass(frozen=True)
class Evidence:
    """Each restart's posterior: (R, K) log-probabilities of some graphs, and (R, n, n) edge marginals of all."""

    by_restart: Tensor
    edges: Tensor
    temperature: float

    @classmethod
    def over(cls, graphs: Tensor, scores: Tensor, temperature: float) -> Self:
        """For graphs that hold all the mass between them."""
        if not scores.isfinite().all():
            raise Diverged("the evidence for a graph was not finite")
        return cls(
            scores.log_softmax(-1), torch.tensordot(scores.softmax(-1), graphs.to(scores), 1), temperature
        )

    @property
    def pooled(self) -> Tensor:
        return pool(self.by_restart)

    def confirms(self, graph: Tensor) -> bool:
        """Whether no edge is very likely to differ from this graph's."""
        return bool((self.edges.mean(0) - graph.to(self.edges)).abs().max() < SURPRISE)

    def worth_keeping(self, refined: int) -> Tensor:
        """The graphs to report, the most probable first. The first ``refined`` are always among them."""
        order = self.pooled.argsort(descending=True, stable=True)
        return order[((self.pooled[order] - self.pooled.max()).exp() > NEGLIGIBLE) | (order < refined)]

    def select(self, restarts: Tensor, kept: Tensor, graphs: Tensor) -> Self:
        """Reorder the restarts, and keep some of the graphs. Where all were listed, these now share all the mass."""
        log_probs = self.by_restart[restarts][:, kept]
        if graphs.shape[-1] <= MAX_LISTED:
            return self.over(graphs[kept], log_probs, self.temperature)
        return type(self)(log_probs, self.edges[restarts], self.temperature)


def find_temperature(log_densities: Tensor, least: float) -> float:
    """From the standard error of the difference between restarts, given each one's (R, N) log-density a row."""
    differences = log_densities - log_densities.mean(-1, keepdim=True)
    standard_error = (2 * differences.var(0).sum()).sqrt().item()
    return max(least, standard_error / DISAGREEMENT_A_DEGREE)


def discount_luck(scores: Tensor, refined: Tensor, best: Tensor) -> Tensor:
    """Measure each refined graph's (R, K) lead or lag in units of the spread over restarts, if that is over a nat.

    Where flows fit poorly, luck in training moves whole graphs by far more than the rows' noise does. Two restarts
    hardly measure one graph's spread, so the median graph's serves all. The other graphs were scored on the flow of
    ``refined[best[r]]``, and keep their distance from it.
    """
    own = scores[:, refined]
    leader = own.mean(0).argmax()
    lag = own - own[:, leader, None]
    luck = lag.std(0).index_fill(0, leader[None], torch.nan).nanmedian().nan_to_num()
    lag = lag / luck.clamp(min=1)
    return (scores + (lag - own).gather(1, best[:, None])).index_copy(1, refined, lag)


def flow_error(temperature: float, rows: int) -> float:
    """Roughly how far, in nats a row, flows that disagree this much fall short of the true density."""
    return (temperature * DISAGREEMENT_A_DEGREE) ** 2 / (4 * rows)
