"""What the conjugate evidence owes to faint edges.

Its normal prior makes them rare, so that an edge which the rows can't rule out would look ruled out. And it holds the
head fixed, which overstates how well a weight is known. Both are mended edge by edge, from the weight's posterior.
"""

import math

import torch
from torch import Tensor
from torch.distributions import Normal

from ..._model import conjugate
from ..._model.conjugate import WEIGHT_SCALE

FAINT_SCALE = 0.25  # of half of all weights, in units of the child's noise; the rest keep the model's prior
SPURIOUS_SCALE = 0.04


def allowance(scatter: Tensor, graphs: Tensor, targets: Tensor) -> Tensor:
    """What to add to the log-evidence of K graphs, for a (K, E, n + 1, n + 1) scatter."""
    guide = conjugate.posterior(scatter, graphs, targets).requires_grad_(False)
    weights = guide.coefficients[..., :-1] * (guide.log_precision.mT / 2).exp()
    variances = guide.scale_tril.square().sum(-1)[..., :-1]
    errors = 1 / (1 / variances - WEIGHT_SCALE**-2).clamp(min=1e-9)  # the likelihood's own variance
    estimates = weights * errors / variances

    # A head can make up for a weight everywhere but in the experiments on its child.
    sums, rows = scatter[..., -1, :-1], scatter[..., -1, -1:]
    squares = scatter.diagonal(dim1=-2, dim2=-1)[..., :-1] - sums.square() / rows
    information = ((guide.intervened_log_precision - guide.log_precision).exp() * targets).mT @ squares
    widening = 1 + torch.where(information > 0, 1 / (information * errors), 0)

    def log_marginal(scale: float, error: Tensor) -> Tensor:
        return Normal(0, (scale**2 + error).sqrt()).log_prob(estimates)

    wider = widening * errors
    # A faint edge must also beat the weight that a flow's error makes up, which more rows hardly shrink.
    faint = log_marginal(FAINT_SCALE, wider) + log_marginal(0, wider) - log_marginal(SPURIOUS_SCALE, wider)
    mixed = faint.logaddexp(log_marginal(WEIGHT_SCALE, wider))
    change = mixed - math.log(2) + widening.log() / 2 - log_marginal(WEIGHT_SCALE, errors)
    return (change * graphs.mT).sum((1, 2))
