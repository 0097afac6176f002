"""What a further experiment would tell of the graph.

A perfect intervention leaves its target independent of every other noise term. So it shows which part of the latent
its parents usually supply: for each other noise term, it measures that term's effect on the target. It says next to
nothing of the target's children, whose effects any mixing could mimic.
"""

import numpy as np
import torch
from torch import Tensor

from .._model.linear import WEIGHT_DRIFT
from .fitted import Fitted
from .influence import mechanism_draws
from .record import Record

MIXING_COST = 4.0  # the factor by which the doubt about the mixing raises the variance of that measurement


def gains(record: Record, rows: int) -> np.ndarray:
    """(n,): the mutual information, in nats, of the graph and a new experiment on each latent."""
    if not record.n:
        return np.zeros(0)
    model, (edges, strengths) = record.program.model, mechanism_draws(record)
    eye = torch.eye(edges.shape[-1]).double()
    # In units of the noise terms, [k, j] is the total effect of term k on latent j.
    effects = (eye - strengths).inverse() - eye
    reliabilities = torch.tensor(record.reliabilities or [1.0] * len(eye)).clamp(min=0.01)
    drift = model._drift_scales(model._fitted.all())
    reached, targeted = 1.0, model.targets[:, 0].any(1)
    if (escapes := Fitted(model, record.program.guide).escapes) is not None and targeted.any():
        reached = 1 - float(escapes[targeted].mean())
    variances = MIXING_COST / (rows * reached * reliabilities.outer(reliabilities))
    variances = variances + drift**2 + drift[:, None] ** 2 + WEIGHT_DRIFT**2
    return np.array(
        [_information(edges[..., j], effects[..., j] / variances[:, j].sqrt()) for j in range(record.n)]
    )


def _information(parents: Tensor, signals: Tensor) -> float:
    """Of the parents, in a measurement of the signals with standard normal errors, from (draws, n) values of both.

    It is summed over the parents, each given the draws other than that which was measured.
    """
    errors = torch.randn_like(signals)
    log_weights = -torch.cdist(signals + errors, signals).square().fill_diagonal_(torch.inf) / 2
    before, after = parents.double().mean(0), log_weights.softmax(1) @ parents.double()
    return max(0.0, float((_entropy(before) - _entropy(after).mean(0)).sum()))


def _entropy(p: Tensor) -> Tensor:
    return torch.special.entr(p.clamp(0, 1)) + torch.special.entr((1 - p).clamp(0, 1))
