"""Train flows without a hypothesis, so that each environment becomes some Gaussian."""

import torch
from torch import Tensor, nn

from .._model.flow import Flow
from .moments import Moments
from .pairs import contrast
from .rows import Rows
from .training import Stage, robust_loss, train

BATCH = 256  # rows an environment
LEAST = 96  # likewise, on few rows
BUDGET = 1536  # rows over all environments, unless their covariances need more
CONTRAST = (
    20.0  # the weight of telling pairs apart, which is right for any mechanisms where Gaussians are not
)


def warm_up(rows: Rows, pairs: Tensor, starts: int, keep: int, stage: Stage) -> Flow:
    """Train independent flows and keep the best. Each holds the latents up to an affine map, roughly."""
    training, held_out = rows[~rows.held_out], rows[rows.held_out]
    n_environments, n = len(rows.sizes), rows.values.shape[1]
    total = training.sizes.sum()
    shares = training.sizes / total
    batch = min(BATCH, rows.batch_size(BUDGET, max(4 * n + 16, min(LEAST, BUDGET // n_environments))))
    flow = Flow(starts, n).to(rows.values)
    flow.adapt(training.batch(16 * batch).flatten(0, 1).T, torch.linspace(0, 0.6, starts).to(rows.values))
    weights = nn.Parameter(rows.values.new_zeros(starts, len(pairs), n + 1))
    module = nn.ModuleList([flow, nn.ParameterList([weights] if len(pairs) else [])])
    probe = Rows.split(list(training.batch(1000)))

    def loss() -> Tensor:
        y, log_det = flow(training.batch(batch).flatten(0, 1).T)
        y = y.unflatten(-1, (n_environments, batch)).transpose(1, 2)
        confusion = CONTRAST * contrast(y[:, pairs], weights).sum(-1) * 2 / n_environments
        y = y - y.mean(-1, keepdim=True)
        spread = torch.linalg.slogdet(y @ y.mT / batch)[1]
        each = spread / 2 - log_det.unflatten(-1, (n_environments, batch)).mean(-1)
        return (each @ shares + confusion + flow.penalty() / total).sum()

    def held_out_loss() -> Tensor:
        y, log_det = flow(probe.values.T)
        moments = Moments.of(y, log_det, probe)
        return robust_loss(moments.log_densities(flow, held_out), held_out, shares)

    return flow.select(train(module, loss, held_out_loss, stage).argsort()[:keep])
