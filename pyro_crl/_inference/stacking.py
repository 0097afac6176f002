"""Weighing modes by how well they predict held-out rows (Yao, Vehtari and Gelman, 2022).

Evidence alone would give all weight to the luckiest flow, and a plain mean would give a broken one half. The mixture
that predicts best shares the weight among modes that predict about equally well.
"""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp
from torch import Tensor

PRIOR_ROWS = 1.0  # that each mode is given in advance, so that modes which predict alike get equal weights
CHANCE = 0.01  # nats a row, by which the fits of two flows differ by chance
# A tolerance: nats by which the errors of two sound flows make a row's log-densities differ.
WIDEST_SPREAD = 0.4
STANDARD_ERRORS = 2.0  # a tolerance


def contenders(log_densities: Tensor) -> Tensor:
    """(M,) booleans, from (M, rows) log-densities: the modes that do not clearly predict worse than the best.

    A mixture can gain from a wrong mode too, wherever that covers a few rows that the others miss. But two
    flows whose log-densities differ with a variance of v in most rows have errors that sum to v / 2 nats a row, and
    luck decides how they share that.
    """
    gaps = log_densities[log_densities.mean(1).argmax()] - log_densities
    spreads = gaps.quantile(gaps.new_tensor([0.25, 0.75]), 1).diff(dim=0)[0] / 1.349
    return (
        gaps.mean(1)
        <= CHANCE
        + spreads.clamp(max=WIDEST_SPREAD).square() / 2
        + STANDARD_ERRORS * gaps.std(1) / gaps.shape[1] ** 0.5
    )


def stacking_weights(log_densities: Tensor) -> Tensor:
    """The (M,) weights of the mixture that gives the rows the highest density, from their (M, rows) log-densities."""
    table = log_densities.double().cpu().numpy().T

    def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
        log_weights = log_softmax(logits)
        counts = np.exp(log_softmax(table + log_weights, 1)).sum(0) + PRIOR_ROWS
        height = logsumexp(table + log_weights, 1).sum() + PRIOR_ROWS * log_weights.sum()
        return -height, counts.sum() * np.exp(log_weights) - counts

    logits = minimize(loss, np.zeros(table.shape[1]), jac=True).x
    return torch.as_tensor(logits, device=log_densities.device).softmax(0)


def as_chains(weights: Tensor, chains: int) -> Tensor:
    """(chains, M): each mode's share in each of some chains, which together give the modes these weights.

    The modes fill the chains in turn, so the chains differ as much as the modes allow.
    """
    ends = chains * (torch.ones_like(weights).outer(torch.ones_like(weights)).tril() @ weights)
    places = torch.arange(chains, device=weights.device)[:, None]
    return (ends - places).clamp(0, 1) - (ends - chains * weights - places).clamp(0, 1)
