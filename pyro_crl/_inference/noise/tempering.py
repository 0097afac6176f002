"""How much less drawn codes tell of the graph than as many rows without noise."""

import torch
from torch import Tensor

from .prior import NoiseTerms

LEAST_RELIABILITY = 0.05


@torch.no_grad()
def reliabilities(doubt: Tensor, prior: NoiseTerms) -> Tensor:
    """The share of the variance that a row reveals, in n directions, from the guide's mean (n, n) covariance."""
    terms = prior.shared[0, :, :-1]
    return 1 - torch.linalg.eigvalsh(terms @ doubt @ terms.T)


def information_lost(shares: Tensor) -> float:
    """Of the information on a correlation, noise leaves the product of two reliabilities. The least two are taken."""
    return 1 / shares.clamp(min=LEAST_RELIABILITY).sort().values[:2].prod().item()
