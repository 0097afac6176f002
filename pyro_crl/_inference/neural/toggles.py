"""The evidence for parent sets near one graph's, from networks fitted with one parent more or less."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..._model.mechanisms import Kind
from ..rows import Rows
from ..training import ROW_LIMIT, Stage
from .networks import Networks

FREEDOM = 6  # the number of parameters that an edge counts as


def edge_cost(rows: int, temperature: float) -> float:
    """The Occam factor of an edge, in nats, as in BIC. Networks are point estimates, and bring none of their own."""
    return FREEDOM / 2 * math.log1p(rows / temperature)


@dataclass(frozen=True)
class Toggles:
    """``gains[i, j]`` is what latent j's log-likelihood gains if i joins its parents, or leaves them. On the CPU."""

    graph: Tensor
    gains: Tensor
    rows: int
    temperature: float

    def at(self, temperature: float) -> Self:
        return type(self)(self.graph, self.gains, self.rows, temperature)

    def log_evidence(self, parents: Tensor) -> Tensor:
        """(K, n), where row j of the (K, n, n) booleans holds j's parents. The graph's own likelihood counts as 1.

        Losses add up. Of several new parents only the best counts, as they may all tell the same thing.
        """
        lost = (self.gains.T.clamp(max=0) * (self.graph.T & ~parents)).sum(-1)
        won = (self.gains.T.clamp(min=0) * (parents & ~self.graph.T)).amax(-1)
        return (lost + won) / self.temperature - edge_cost(self.rows, self.temperature) * parents.sum(-1)

    def without_weakest(self, graph: Tensor, required: np.ndarray) -> Tensor:
        """The graph without the edge that matters least, of those that may go."""
        spare = graph.cpu() & ~torch.as_tensor(required)
        weakest = torch.where(spare, self.gains.abs(), torch.inf).argmin()  # on the diagonal if none is spare
        return graph.flatten().index_fill(0, weakest.to(graph.device), False).view(graph.shape)

    def closest(self, graphs: Tensor) -> Tensor:
        """For each latent of (K, n, n) graphs, the toggle that changes it most; its own index if none does."""
        changed = torch.where(graphs.cpu() != self.graph, self.gains.abs(), -2)
        return (changed + torch.eye(len(self.graph))).argmax(1).to(graphs.device)


def fit_toggles(
    family: Kind, latents: Rows, graphs: Tensor, targets: Tensor, temperature: float, stage: Stage
) -> tuple[list[Toggles], Networks]:
    """For S sets of latents, (N, S, n), with a graph each. Copy s · n + i of the networks toggles parent i of set s."""
    count, n, _ = graphs.shape
    eye = torch.eye(n, dtype=torch.bool, device=graphs.device)
    toggled = (graphs[:, None] ^ (eye[:, :, None] & ~eye)).flatten(0, 1)
    source = torch.arange(count, device=graphs.device).repeat_interleave(n)
    networks = Networks.linear(family, latents, source, toggled, targets).fit(latents, source, stage)
    gains = torch.zeros_like(graphs, dtype=torch.float64)
    for terms in networks.terms(latents, source):
        terms = terms.unflatten(0, (count, n))
        gains += (terms - terms[:, None, eye]).clamp(-ROW_LIMIT, ROW_LIMIT).sum(-1, dtype=gains.dtype)
    rows = len(latents.values)
    return [
        Toggles(g, gain, rows, temperature) for g, gain in zip(graphs.cpu(), gains.cpu(), strict=True)
    ], networks
