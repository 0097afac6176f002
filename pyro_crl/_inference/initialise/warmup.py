"""Train flows without a hypothesis, so that each environment becomes some multivariate t."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from ..._model.drift import freedom_of
from ..._model.flow import Flow
from ..._model.mixing import OFFSET_SCALES, with_outliers
from ..rows import Rows
from ..training import Stage, robust_loss, train
from ..workers import groups, joined, spread
from .pairs import contrast

BATCH = 256  # rows an environment
LEAST = 96  # likewise, on few rows
BUDGET = 1536  # rows over all environments, unless their covariances need more
CONTRAST = 20.0  # the weight of telling pairs apart, which is right for any mechanisms
REWEIGHTINGS = 2  # steps of EM in each batch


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


@dataclass(frozen=True)
class Students:
    """A multivariate t for each copy and environment. Values are (C, E, n, rows), and ``freedom`` is (C, 1, 1)."""

    mean: Tensor
    factor: Tensor
    freedom: Tensor

    @classmethod
    def weighted(cls, y: Tensor, weights: Tensor, freedom: Tensor) -> Self:
        weights = (weights / weights.sum(-1, keepdim=True))[:, :, None]
        mean = (y * weights).sum(-1, keepdim=True)
        return cls(mean, torch.linalg.cholesky_ex((y - mean) * weights @ (y - mean).mT)[0], freedom)

    def of(self, environment: int) -> "Students":
        return Students(self.mean[:, environment, None], self.factor[:, environment, None], self.freedom)

    def distances(self, y: Tensor) -> Tensor:
        """Squared Mahalanobis distances."""
        return (torch.linalg.inv_ex(self.factor)[0] @ (y - self.mean)).square().sum(2)

    def log_volume(self) -> Tensor:
        return self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)

    def log_prob(self, distances: Tensor) -> Tensor:
        freedom, wide, n = self.freedom, self.freedom.double(), self.mean.shape[2]
        constant = (((wide + n) / 2).lgamma() - (wide / 2).lgamma() - n / 2 * (math.pi * wide).log()).to(
            freedom
        )
        return constant - self.log_volume() - (freedom + n) / 2 * (distances / freedom).log1p()


def _train(
    flow: Flow, rows: Rows, movable: Tensor, pairs: Tensor, stage: Stage
) -> tuple[Flow, Tensor, Tensor]:
    training, held_out = rows[~rows.held_out], rows[rows.held_out]
    n_environments, batch, total = len(rows.sizes), _batch_size(rows), training.sizes.sum()
    shares, probe = training.sizes / total, training.batch(1000)
    weights, offsets, tails, outliers = (
        nn.Parameter(rows.values.new_zeros(flow.copies, *shape))
        for shape in ((len(pairs), flow.n + 1), (n_environments, flow.n), (1, 1), (1, 1))
    )
    module = nn.ModuleList(
        [flow, nn.ParameterList([offsets, tails, outliers, *[weights] * bool(len(pairs))])]
    )

    def shifts() -> Tensor:
        return max(OFFSET_SCALES) * offsets * movable[:, None]

    def unmix(x: Tensor, which: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """From (environments, rows, n) codes to (C, environments, n, rows) values."""
        y, log_det = flow((x - shifts()[:, which, None]).flatten(1, 2).mT)
        return y.unflatten(-1, x.shape[:2]).transpose(1, 2), log_det.unflatten(-1, x.shape[:2])

    def terms(base: Students, distances: Tensor, log_det: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return with_outliers(base.log_prob(distances) + log_det, x, outliers)

    def reweighted(y: Tensor, log_det: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By EM: the rows' weights in the t, their chances of being no outlier, and their log-density."""
        y, log_det, freedom = y.detach(), log_det.detach(), freedom_of(tails)
        weights = torch.ones_like(log_det)
        for _ in range(REWEIGHTINGS):
            base = Students.weighted(y, weights, freedom)
            distances = base.distances(y)
            ordinary, outlying = terms(base, distances, log_det, x)
            shares = (ordinary - outlying).detach().sigmoid().clamp(min=1e-6)
            weights = shares * ((freedom + flow.n) / (freedom + distances)).detach()
        return weights, shares, ordinary.logaddexp(outlying)

    def loss() -> Tensor:
        y, log_det = unmix(x := training.batch(batch))
        confusion = (
            CONTRAST * contrast(y[:, pairs], weights).sum(-1) * 2 / n_environments if len(pairs) else 0
        )
        own, ordinary, log_density = reweighted(y, log_det, x)
        # With the t's mean and scale at their best, the volumes alone have the likelihood's gradient in the flow.
        volumes = ordinary * (Students.weighted(y, own, tails).log_volume() - log_det)
        each = (volumes - log_density).mean(-1)
        penalty = flow.penalty() + offsets.square().sum((1, 2)) / 2
        return (each @ shares + confusion + penalty / total).sum()

    def held_out_loss() -> Tensor:
        y, log_det = unmix(probe)
        base, densities = Students.weighted(y, reweighted(y, log_det, probe)[0], freedom_of(tails)), []
        for e, x in enumerate(held_out.by_environment(held_out.values.T)):
            y, log_det = unmix(x.T[None], slice(e, e + 1))
            densities.append(torch.logaddexp(*terms(base.of(e), base.of(e).distances(y), log_det, x.T)))
        return robust_loss(torch.cat(densities, -1)[:, 0], held_out, shares)

    losses = train(module, loss, held_out_loss, stage)
    return flow, shifts().detach(), losses
