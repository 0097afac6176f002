"""Train flows without a hypothesis, so that each environment becomes some Gaussian."""

from functools import partial

import torch
from torch import Tensor, nn

from .._model.flow import Flow
from .moments import Moments
from .pairs import contrast
from .rows import Rows
from .training import Stage, robust_loss, train
from .workers import groups, joined, spread

BATCH = 256  # rows an environment
LEAST = 96  # likewise, on few rows
BUDGET = 1536  # rows over all environments, unless their covariances need more
CONTRAST = 20.0  # the weight of telling pairs apart, which is right for any mechanisms


def warm_up(rows: Rows, pairs: Tensor, starts: int, keep: int, stage: Stage) -> Flow:
    """Train independent flows and keep the best. Each holds the latents up to an affine map, roughly."""
    flow = Flow(starts, rows.values.shape[1]).to(rows.values)
    sample = rows[~rows.held_out].batch(16 * _batch_size(rows)).flatten(0, 1).T
    flow.adapt(sample, torch.linspace(0, 0.6, starts).to(rows.values))
    tasks = [partial(_train, flow.select(group), rows, pairs) for group in groups(flow, starts)]
    trained, losses = zip(*spread(tasks, stage, rows.values.device), strict=True)
    flow.load_state_dict(joined(trained))
    return flow.select(torch.cat(losses).argsort()[:keep])


def _batch_size(rows: Rows) -> int:
    least = max(4 * rows.values.shape[1] + 16, min(LEAST, BUDGET // len(rows.sizes)))
    return min(BATCH, rows.batch_size(BUDGET, least))


def _train(flow: Flow, rows: Rows, pairs: Tensor, stage: Stage) -> tuple[Flow, Tensor]:
    training, held_out = rows[~rows.held_out], rows[rows.held_out]
    n_environments, batch, total = len(rows.sizes), _batch_size(rows), training.sizes.sum()
    shares = training.sizes / total
    weights = nn.Parameter(rows.values.new_zeros(flow.copies, len(pairs), flow.n + 1))
    module = nn.ModuleList([flow, nn.ParameterList([weights] if len(pairs) else [])])
    probe = Rows.split(list(training.batch(1000)))

    def loss() -> Tensor:
        y, log_det = flow(training.batch(batch).flatten(0, 1).T)
        y = y.unflatten(-1, (n_environments, batch)).transpose(1, 2)
        confusion = (
            CONTRAST * contrast(y[:, pairs], weights).sum(-1) * 2 / n_environments if len(pairs) else 0
        )
        y = y - y.mean(-1, keepdim=True)
        volume = torch.linalg.slogdet(y @ y.mT / batch)[1]
        each = volume / 2 - log_det.unflatten(-1, (n_environments, batch)).mean(-1)
        return (each @ shares + confusion + rows.temperature * flow.penalty() / total).sum()

    def held_out_loss() -> Tensor:
        y, log_det = flow(probe.values.T)
        moments = Moments.of(y, log_det, probe)
        return robust_loss(moments.log_densities(flow, held_out), held_out, shares)

    return flow, train(module, loss, held_out_loss, stage)
