"""How well noisy rows measure their codes."""

import torch
from torch import Tensor

from .prior import NoiseTerms


@torch.no_grad()
def reliabilities(doubt: Tensor, prior: NoiseTerms) -> Tensor:
    """The share of the variance that a row reveals, in n directions, from the guide's mean (n, n) covariance."""
    terms = prior.shared[0, :, :-1]
    return 1 - torch.linalg.eigvalsh(terms @ doubt @ terms.T)
