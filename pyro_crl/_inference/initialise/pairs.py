"""What environments that are known to share a target show of it, whatever the mechanisms.

Their densities differ in the target's factor alone, so the log-odds that a row is from one and not the other is a
function of the target. If the interventions differ in mean, a logistic regression finds it.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ..layout import Layout
from .bfgs import minimise

TELLING = 0.8 * math.log(2)  # the logistic loss under which a pair differs enough to point at its target
STEPS = 300


def find_pairs(groups: Tensor) -> Tensor:
    """(P, 2): the first and the last environment of each group that has several."""
    members = [(groups == group).nonzero()[:, 0] for group in groups.unique()]
    return groups.new_tensor([[each[0], each[-1]] for each in members if len(each) > 1]).view(-1, 2)


def contrast(y: Tensor, weights: Tensor) -> Tensor:
    """The (..., P) logistic loss of telling apart (..., P, 2, n, rows) values with (..., P, n + 1) weights."""
    logits = (weights[..., None, None, :-1] @ y)[..., 0, :] + weights[..., None, -1:]
    return (softplus(logits[..., 0, :]) + softplus(-logits[..., 1, :])).mean(-1) / 2


def paired_heads(y: Tensor, heads: Tensor, layout: Layout) -> Tensor:
    """Give each latent that a pair points at its regression, in (R, K, n, n + 1) heads on (R, E, n, rows) values."""
    pairs, heads = find_pairs(layout.groups), heads.clone()
    if not len(pairs):
        return heads
    values = y[:, pairs].flatten(0, 1).double()

    def loss(weights: Tensor, which: Tensor) -> Tensor:
        return contrast(values[which], weights) + weights.square().sum(-1) / (200 * values.shape[-1])

    weights = minimise(loss, pad(torch.zeros_like(values[:, 0, :, 0]), (0, 1)), 1e-7, STEPS)
    telling = (contrast(values, weights) < TELLING).view(len(y), -1).all(0)
    for pair, each in zip(
        pairs[telling], weights.unflatten(0, (len(y), -1)).movedim(1, 0)[telling], strict=True
    ):
        heads[:, :, layout.targets[pair[0]].int().argmax()] = each[:, None]
    return heads
