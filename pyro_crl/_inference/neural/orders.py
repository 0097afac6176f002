"""Exact sums over all DAGs, for scores that are a sum over latents.

The prior draws an order, and each latent's parents from those before it. So a sum over DAGs is a sum over
orders, which depends only on the set of latents placed so far: 2ⁿ sets, each written as the bits of an integer.
"""

import math

import torch
from torch import Tensor


def sum_over_orders(parent_sets: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the mean over orders of the sum over DAGs, and the (n, n) probability of each edge.

    Args:
        parent_sets: (M, n) booleans.
        scores: (M, n), the log-weight of latent j having that set of parents; −∞ if it holds j.
    """
    n, device = parent_sets.shape[1], scores.device
    codes = (parent_sets << torch.arange(n, device=device)).sum(1)
    sets = torch.arange(1 << n, device=device)
    sizes = sum(sets >> j & 1 for j in range(n))
    by_size = [sets[sizes == size] for size in range(n)]

    within = scores.new_full((n, 1 << n), -torch.inf)  # [j, S]: summed over j's parent sets inside S
    within[:, codes] = scores.T
    for row in within:
        _accumulate(row, 0, 1)

    before, after = scores.new_full((2, 1 << n), -torch.inf)  # the weight of S coming first; of all the rest
    before[0] = after[-1] = 0
    for layer in by_size:
        for j in range(n):
            free = layer[layer >> j & 1 == 0]
            before[free | 1 << j] = before[free | 1 << j].logaddexp(before[free] + within[j, free])
    for layer in reversed(by_size):
        for j in range(n):
            free = layer[layer >> j & 1 == 0]
            after[free] = after[free].logaddexp(within[j, free] + after[free | 1 << j])

    edges = scores.new_empty(n, n)
    for j in range(n):
        others = torch.where(sets >> j & 1 == 0, before + after[sets | 1 << j], -torch.inf)
        _accumulate(others, 1, 0)
        edges[:, j] = (others[codes] + scores[:, j] - before[-1]).exp() @ parent_sets.to(scores)
    return before[-1] - math.lgamma(n + 1), edges.clamp(max=1)


def _accumulate(values: Tensor, source: int, sink: int) -> None:
    """Give each set the log-sum over its subsets (0 to 1) or its supersets (1 to 0), in place."""
    for bit in range(len(values).bit_length() - 1):
        halves = values.view(-1, 2, 1 << bit)
        torch.logaddexp(halves[:, sink], halves[:, source], out=halves[:, sink])
