"""Graphs that fit the rows almost alike, where a latent is almost a function of another.

If z₂ = h(z₁) but for a little noise, the map z₃ → z₃ − f(z₂) + f(h(z₁)) turns the chain 1 → 2 → 3 into a fork. Only the
experiment on latent 3 can tell the two apart, and barely. They are too far apart for one expansion to hold both, so
each needs a mode of its own.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from ..._model.graphs import is_cyclic


def rewirings(graph: Tensor, precisions: Tensor, allowed: Tensor, most: int) -> Tensor:
    """(K, n, n): the graph, and at most so many others in which latents have swapped a parent for its neighbour.

    The fewest swaps come first, and among those the swaps across the edges whose effects have the largest (n,)
    ``precisions`` of their noise.
    """
    found, weights, permitted = [graph.cpu().numpy()], precisions.cpu().numpy(), allowed.cpu().numpy()
    for known in found:  # it grows, so this is a breadth-first search
        closeness = np.maximum(known * weights, (known * weights).T)
        pairs = sorted(np.argwhere(closeness), key=lambda pair: -closeness[tuple(pair)])
        for (old, new), child in itertools.product(pairs, range(len(known))):
            other = known.copy()
            other[old, child], other[new, child] = False, True
            possible = known[old, child] and permitted[new, child] and not is_cyclic(other[None])[0]
            if possible and len(found) <= most and not any((other == each).all() for each in found):
                found.append(other)
    return torch.as_tensor(np.stack(found), device=graph.device)
