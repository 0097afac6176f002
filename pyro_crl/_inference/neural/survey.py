"""Searching and summing over graphs too many to list, for evidence that is a sum over latents."""

import heapq
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..._model.graphs import MAX_PARENTS, is_cyclic
from ..._model.priors import GraphPrior, subsets
from ..training import Diverged
from .evidence import Evidence
from .orders import sum_over_orders

LISTED = 100  # graphs
SETS_AT_ONCE = 4096


class Scorer(Protocol):
    """One restart's evidence, on the CPU."""

    def log_evidence(self, parents: Tensor) -> Tensor:
        """Each latent's (K, n) term, where row j of the (K, n, n) booleans holds j's parents."""


def survey(
    scorers: Sequence[Scorer], prior: GraphPrior, near: Tensor, temperature: float
) -> tuple[Tensor, Evidence]:
    """The most probable graphs, found from one near them; their share of the posterior, and its edge marginals."""
    n, graphs = len(near), best_graphs(scorers, prior, near, LISTED)
    log_prior = torch.as_tensor(prior.of_graphs(graphs.cpu().numpy()))
    sets = subsets(n, MAX_PARENTS)
    chunks = np.array_split(sets[:, None].repeat(n, 1), 1 + len(sets) // SETS_AT_ONCE)
    log_probs, edges = [], []
    for scorer in scorers:
        table = torch.cat([_scores([scorer], prior, chunk) for chunk in chunks])
        total, marginals = sum_over_orders(torch.as_tensor(sets), table)
        if not total.isfinite():
            raise Diverged("the evidence for the graphs was not finite")
        log_probs.append(log_prior + scorer.log_evidence(graphs.cpu().mT).sum(-1) - total)
        edges.append(marginals)
    return graphs, Evidence(
        torch.stack(log_probs).to(near.device), torch.stack(edges).to(near.device), temperature
    )


def best_graphs(scorers: Sequence[Scorer], prior: GraphPrior, near: Tensor, count: int) -> Tensor:
    """The best few graphs that adding, removing and reversing edges leads to, the best first.

    It sets out from those edges of the DAG ``near`` that gain, which must include any that are required.
    """
    n = len(near)
    toggles = np.eye(n, dtype=bool)[:, None]

    def changes(graph: np.ndarray) -> tuple[float, np.ndarray]:
        scores = _scores(scorers, prior, np.concatenate([graph.T[None], graph.T ^ toggles])).numpy()
        if not np.isfinite(scores[0]).all():
            raise Diverged("the evidence for a graph was not finite")
        return scores[0].sum(), scores[1:] - scores[0]

    graph = prior.required.copy()
    # No choice among a DAG's edges can close a cycle, so all latents move at once.
    while ((gains := np.where(near.cpu().numpy(), changes(graph)[1], 0)) > 0).any():
        graph[gains.argmax(0), np.arange(n)] ^= gains.max(0) > 0

    found: list[tuple[float, np.ndarray]] = []
    frontier, seen = [(-changes(graph)[0], graph.tobytes())], {graph.tobytes()}
    while frontier and (len(found) < count or -frontier[0][0] > found[count - 1][0]):
        graph = np.frombuffer(heapq.heappop(frontier)[1], bool).reshape(n, n)
        if is_cyclic(graph):
            continue
        score, gains = changes(graph)
        found = sorted([*found, (score, graph)], key=lambda pair: -pair[0])
        reversals = [([i, j], [j, i]) for i, j in np.argwhere(graph)]
        for move in [([i], [j]) for i, j in np.ndindex(n, n)] + reversals:
            neighbour = graph.copy()
            neighbour[move] ^= True
            gain, key = gains[move].sum(), neighbour.tobytes()
            if gain > -np.inf and key not in seen:
                seen.add(key)
                heapq.heappush(frontier, (-score - gain, key))
    return torch.as_tensor(np.stack([graph for _, graph in found[:count]]), device=near.device)


def _scores(scorers: Sequence[Scorer], prior: GraphPrior, parents: np.ndarray) -> Tensor:
    """(K, n) log-weights of the parent sets in each row of (K, n, n) booleans, averaged over restarts."""
    evidence = torch.stack([scorer.log_evidence(torch.as_tensor(parents)) for scorer in scorers]).mean(0)
    return evidence + torch.as_tensor(
        np.where(parents.sum(-1) > MAX_PARENTS, -np.inf, prior.of_parents(parents))
    )
