"""Train flows without a hypothesis, so that each environment becomes some multivariate t."""

from functools import partial

import torch
from torch import Tensor, nn

from .._model.flow import Flow
from .._model.mixing import OFFSET_SCALES
from .pairs import contrast
from .rows import Rows
from .training import Stage, robust_loss, train
from .workers import groups, joined, spread

BATCH = 256  # rows an environment
LEAST = 96  # likewise, on few rows
BUDGET = 1536  # rows over all environments, unless their covariances need more
CONTRAST = 20.0  # the weight of telling pairs apart, which is right for any mechanisms
FIRST_FREEDOM = 20.0  # of the t, which is then fitted
REWEIGHTINGS = 2


def warm_up(
    rows: Rows, movable: Tensor, pairs: Tensor, starts: int, keep: int, stage: Stage
) -> tuple[Flow, Tensor]:
    """Train independent flows and keep the best, with the (keep, E, n) offsets of the ``movable`` environments.

    Each holds the latents up to an affine map, roughly.
    """
    flow = Flow(starts, rows.values.shape[1]).to(rows.values)
    sample = rows[~rows.held_out].batch(16 * _batch_size(rows)).flatten(0, 1).T
    flow.adapt(sample, torch.linspace(0, 0.6, starts).to(rows.values))
    tasks = [partial(_train, flow.select(group), rows, movable, pairs) for group in groups(flow, starts)]
    trained, offsets, losses = zip(*spread(tasks, stage, rows.values.device), strict=True)
    flow.load_state_dict(joined(trained))
    best = torch.cat(losses).argsort()[:keep]
    return flow.select(best), torch.cat(offsets)[best]


def _batch_size(rows: Rows) -> int:
    least = max(4 * rows.values.shape[1] + 16, min(LEAST, BUDGET // len(rows.sizes)))
    return min(BATCH, rows.batch_size(BUDGET, least))


class Students:
    """A multivariate t for each copy and environment, fitted to (C, E, n, rows) values by reweighting the rows."""

    def __init__(self, y: Tensor, freedom: Tensor) -> None:
        self.freedom, weights = freedom, torch.ones_like(y[:, :, :1])
        with torch.no_grad():
            for _ in range(REWEIGHTINGS):
                self._fit(y, weights)
                weights = (freedom + y.shape[2]) / (freedom + self.distances(y)[:, :, None])
        self._fit(y, weights)

    def _fit(self, y: Tensor, weights: Tensor) -> None:
        weights = weights / weights.sum(-1, keepdim=True)
        self.mean = (y * weights).sum(-1, keepdim=True)
        self.factor = torch.linalg.cholesky_ex((y - self.mean) * weights @ (y - self.mean).mT)[0]

    def distances(self, y: Tensor, which: slice = slice(None)) -> Tensor:
        """Squared Mahalanobis distances."""
        return (torch.linalg.inv_ex(self.factor[:, which])[0] @ (y - self.mean[:, which])).square().sum(2)

    def log_volume(self) -> Tensor:
        return self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def log_radial(self, distances: Tensor) -> Tensor:
        """The log-density, but for the volume and a constant."""
        freedom, n = self.freedom[..., 0], self.mean.shape[2]
        constant = ((freedom + n) / 2).lgamma() - (freedom / 2).lgamma() - n / 2 * (freedom / 2).log()
        return constant - (freedom + n) / 2 * (distances / freedom).log1p()


def _train(flow: Flow, rows: Rows, movable: Tensor, pairs: Tensor, stage: Stage) -> tuple[Flow, Tensor, Tensor]:
    training, held_out = rows[~rows.held_out], rows[rows.held_out]
    n_environments, batch, total = len(rows.sizes), _batch_size(rows), training.sizes.sum()
    shares, probe = training.sizes / total, training.batch(1000)
    weights, offsets, tails = (
        nn.Parameter(rows.values.new_zeros(flow.copies, *shape))
        for shape in ((len(pairs), flow.n + 1), (n_environments, flow.n), (1, 1))
    )
    module = nn.ModuleList([flow, nn.ParameterList([offsets, tails, *[weights] * bool(len(pairs))])])

    def shifts() -> Tensor:
        return max(OFFSET_SCALES) * offsets * movable[:, None]

    def unmix(x: Tensor, which: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """From (environments, rows, n) codes to (C, environments, n, rows) values."""
        y, log_det = flow((x - shifts()[:, which, None]).flatten(1, 2).mT)
        return y.unflatten(-1, x.shape[:2]).transpose(1, 2), log_det.unflatten(-1, x.shape[:2])

    def students(y: Tensor) -> Students:
        return Students(y, 2 + FIRST_FREEDOM * (3 * tails[..., None]).clamp(max=3).exp())

    def loss() -> Tensor:
        y, log_det = unmix(training.batch(batch))
        confusion = (
            CONTRAST * contrast(y[:, pairs], weights).sum(-1) * 2 / n_environments if len(pairs) else 0
        )
        base = students(y)
        # The volume alone has the likelihood's gradient in the flow, as the t's mean and scale are at their best.
        each = base.log_volume() - (log_det + base.log_radial(torch.no_grad()(base.distances)(y))).mean(-1)
        penalty = rows.temperature * flow.penalty() + offsets.square().sum((1, 2)) / 2
        return (each @ shares + confusion + penalty / total).sum()

    def held_out_loss() -> Tensor:
        base, densities = students(unmix(probe)[0]), []
        for e, x in enumerate(held_out.by_environment(held_out.values.T)):
            y, log_det = unmix(x.T[None], own := slice(e, e + 1))
            densities.append(log_det + base.log_radial(base.distances(y, own)) - base.log_volume()[:, own, None])
        return robust_loss(torch.cat(densities, -1)[:, 0], held_out, shares)

    losses = train(module, loss, held_out_loss, stage)
    return flow, shifts().detach(), losses
