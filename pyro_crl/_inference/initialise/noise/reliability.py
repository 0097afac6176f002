"""How well noisy rows measure their codes."""

import torch
from torch import Tensor

from ...._model.flow import through
from .prior import CodePrior


@torch.no_grad()
def reliabilities(first: Tensor, second: Tensor, prior: CodePrior) -> Tensor:
    """The share of the variance that a row reveals, in n directions, from two (N, n) draws of the rows' codes."""
    gaps = (through(prior.flow, first)[0] - through(prior.flow, second)[0]) @ prior.terms.shared[0, :, :-1].T
    return 1 - torch.linalg.eigvalsh(gaps.T @ gaps / (2 * len(gaps)))
