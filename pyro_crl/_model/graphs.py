"""Labelled DAGs, and the orders that they agree with. In a graph, ``[i, j]`` means i → j."""

import itertools
import math
from functools import cache

import numpy as np

MAX_LISTED = 5  # latents whose DAGs can be listed: 29,281 of them; six latents have 3,781,503
# Budgets. A dense expansion costs n⁶ an environment. Beyond the first, the model has only the parts that allow a sparse
# one: linear mechanisms, and no cosines, measurement noise, offsets or escapes.
MAX_FULL, MAX_LATENTS = 20, 50
ORDERS = 500  # that are drawn for a graph of more than MAX_FULL latents; a budget, for an error of some 5% in its share


def complete_dags(n: int) -> np.ndarray:
    """The (n!, n, n) graphs that hold every forward edge of one order."""
    place = np.array(list(itertools.permutations(range(n))))
    return place[:, :, None] < place[:, None, :]


def all_dags(n: int) -> np.ndarray:
    """Every DAG on n labelled latents, as (K, n, n) booleans, the empty graph first."""
    bits = 1 << np.arange(n * n)
    forward = np.array([bits[graph.ravel()] for graph in complete_dags(n)])
    subsets = np.array(list(itertools.product((0, 1), repeat=forward.shape[1])), dtype=int)
    codes = np.unique(forward @ subsets.T)
    return (codes[:, None] & bits > 0).reshape(-1, n, n)


def parent_codes(graphs: np.ndarray) -> np.ndarray:
    """Each latent's parent set as an integer whose bit i stands for parent i: (..., n)."""
    return (1 << np.arange(graphs.shape[-1])) @ graphs


def paths(graphs: np.ndarray) -> np.ndarray:
    """Whether a directed path leads from i to j, in (..., n, n) graphs."""
    for _ in range(graphs.shape[-1].bit_length()):
        graphs = graphs | graphs @ graphs
    return graphs


def is_cyclic(graphs: np.ndarray) -> np.ndarray:
    return np.asarray(paths(graphs).diagonal(axis1=-2, axis2=-1).any(-1))


def share_of_orders(graphs: np.ndarray) -> np.ndarray:
    """The share of all orders that each of (K, n, n) DAGs agrees with."""
    n = graphs.shape[-1]
    if n > MAX_FULL:
        return np.array([_sampled_share(graph) for graph in graphs])
    parents = parent_codes(graphs)
    if n > MAX_LISTED:
        return np.array([_share(row) for row in parents.tolist()])
    ways = np.zeros((1 << n, len(graphs)))
    ways[0] = 1
    for placed in range(1 << n):
        for j in range(n):
            if not placed >> j & 1:
                ways[placed | 1 << j] += ways[placed] * (parents[:, j] & ~placed == 0)
    return ways[-1] / math.factorial(n)


def _share(parents: list[int]) -> float:
    """For one large graph. Some root comes first, and what then falls apart is ordered independently."""
    n = len(parents)
    linked = [parents[j] | sum(1 << i for i in range(n) if parents[i] >> j & 1) for j in range(n)]

    @cache
    def share(left: int) -> float:
        if left.bit_count() < 2:
            return 1.0
        part = unvisited = left & -left
        while unvisited:
            j = unvisited.bit_length() - 1
            new = linked[j] & left & ~part
            part, unvisited = part | new, unvisited ^ 1 << j | new
        if part != left:
            return share(part) * share(left ^ part)
        roots = (j for j in range(n) if left >> j & 1 and not parents[j] & left)
        return sum(share(left ^ 1 << j) for j in roots) / left.bit_count()

    return share((1 << n) - 1)


def _sampled_share(graph: np.ndarray) -> float:
    """By importance sampling. A root comes next in proportion to its descendants, which is exact for a forest.

    All graphs take the same random numbers, so that like graphs err alike.
    """
    n, sizes = len(graph), 1.0 + paths(graph).sum(1)
    waiting, share = np.tile(graph.sum(0), (ORDERS, 1)), np.ones(ORDERS)
    for left, uniform in zip(range(n, 0, -1), np.random.default_rng(0).random((n, ORDERS, 1)), strict=True):
        ends = ((waiting == 0) * sizes).cumsum(1)
        chosen = (ends <= uniform * ends[:, -1:]).sum(1)
        share *= ends[:, -1] / sizes[chosen] / left
        waiting -= graph[chosen]
        waiting[np.arange(ORDERS), chosen] = -1
    return float(share.mean())


def greedy_dag(sizes: np.ndarray, required: np.ndarray) -> np.ndarray:
    """Add the edges whose (n, n) sizes are not 0 to the required ones, the largest first, unless they close a cycle."""
    graph = required.copy()
    for place in (-sizes).argsort(None, kind="stable")[: np.count_nonzero(sizes)]:
        wider = graph.copy()
        wider.flat[place] = True
        graph = graph if is_cyclic(wider) else wider
    return graph
