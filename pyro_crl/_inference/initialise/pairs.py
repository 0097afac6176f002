"""What environments that are known to share a target show of it, whatever the mechanisms.

Their densities differ in the target's factor alone, so the log-odds that a row is from one and not the other is a
function of the target. If the interventions differ in mean, a logistic regression finds it.
"""

from torch import Tensor
from torch.nn.functional import softplus


def find_pairs(groups: Tensor) -> Tensor:
    """(P, 2): the first and the last environment of each group that has several."""
    members = [(groups == group).nonzero()[:, 0] for group in groups.unique()]
    return groups.new_tensor([[each[0], each[-1]] for each in members if len(each) > 1]).view(-1, 2)


def contrast(y: Tensor, weights: Tensor) -> Tensor:
    """The (..., P) logistic loss of telling apart (..., P, 2, n, rows) values with (..., P, n + 1) weights."""
    logits = (weights[..., None, None, :-1] @ y)[..., 0, :] + weights[..., None, -1:]
    return (softplus(logits[..., 0, :]) + softplus(-logits[..., 1, :])).mean(-1) / 2
