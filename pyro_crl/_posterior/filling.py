"""The missing values of rows that have no noise, from the fit's own rows nearby."""

import torch
from torch import Tensor

NEIGHBOURS = 64  # a budget, for a local regression, which needs more than the most latents
RIDGE = 1e-4  # a tolerance, as a share of the neighbours' variance
VALUES_AT_ONCE = 1 << 22  # bounds the memory of the distances


def filled(x: Tensor, simulated: Tensor) -> Tensor:
    """By a linear regression on the values that each row has, among the simulated rows that are nearest in those.

    So a value that the others fix is all but exact, and one that they leave open is its conditional mean.
    """
    mean, scale, result = simulated.mean(0), simulated.std(0).clamp(min=1e-12), x.clone()
    others, gappy = (simulated - mean) / scale, x.isnan().any(1).nonzero()[:, 0]
    for rows in gappy.split(max(1, VALUES_AT_ONCE // max(len(others), NEIGHBOURS * len(mean)))):
        own, seen = ((x[rows] - mean) / scale).nan_to_num(), (~x[rows].isnan()).to(x)
        near = others[(seen @ others.square().T - 2 * own @ others.T).topk(NEIGHBOURS, largest=False).indices]
        centre = near.mean(1, keepdim=True)
        shown = (near - centre) * seen[:, None]
        gram = shown @ shown.mT
        gram.diagonal(dim1=1, dim2=2).add_(RIDGE * shown.square().sum((1, 2))[:, None] + 1e-12)
        weights = torch.linalg.solve(gram, shown @ (own[:, None] - centre).mT)
        result[rows] = torch.where(
            seen > 0, x[rows], mean + scale * (centre + weights.mT @ (near - centre))[:, 0]
        )
    return result
