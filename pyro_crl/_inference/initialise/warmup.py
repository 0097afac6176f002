"""Train flows without a hypothesis, so that each environment follows some linear SCM with t errors."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..._model.drift import freedom_of
from ..._model.flow import Flow
from ..._model.graphs import MAX_FULL
from ..._model.mixing import OFFSET_SCALES, OUTLIER_MEAN, OUTLIER_SCALE, outlier_density, with_outliers
from ..effort import Effort
from ..rows import Rows
from ..stacking import CHANCE
from ..training import Stage, robust_loss, train
from ..workers import groups, spread
from .pairs import contrast

BATCH = 256  # a budget: the most rows an environment
LEAST_BATCH = 64  # and the least, on few rows
BATCH_ROWS = 900  # a budget over all environments, unless their covariances need more
# Of telling pairs apart, which is right for any mechanisms and so outweighs the regressions.
CONTRAST_WEIGHT = 20.0
# The loss is the same for any affine map of a flow's output. This weight on its divergence from a standard normal
# keeps it from wandering off to a scale at which later steps lose their precision.
STANDARDISING_WEIGHT = 0.004
OFFSET_GAIN = 6.0  # on their learning rate. Offsets must find their place before the flow bends to hide them
ALL = slice(None)
CLIP = 10.0  # standard deviations, so that no lone row sways that divergence
# Steps of EM in each batch, if a code lies this many standard deviations out. Such rows inflate the first regressions,
# and after one step would pass for ordinary ones, which the flow then bends to suit.
REWEIGHTINGS, FAR = 3, 6.0
# A budget, and the nats a row that it gains unless the mixing is all but linear.
LINEAR_STEPS, LINEAR_TOLERANCE = 50, 0.002


def warm_up(
    rows: Rows, movable: Tensor, pairs: Tensor, effort: Effort, stage: Stage
) -> list[tuple[Flow, Tensor]]:
    """Train independent flows and keep the best, each with the (E, n) offsets of the ``movable`` environments.

    Each holds the latents up to an affine map, roughly. Only some are trained with offsets: a flow without them bends
    to hide any that there are, and one with them may find some that there are not.

    The first flow starts as a linear map, for which the regressions are the whole fit. If a few steps find nothing
    better, no more are taken.
    """
    plain, keep = effort.starts, effort.chains
    flow = Flow(plain + effort.offset_starts * bool(movable.any()), rows.values.shape[1]).to(rows.values)
    sample, places = (
        rows[~rows.held_out].batch(16 * _batch_size(rows)).flatten(0, 1).T,
        torch.arange(flow.copies, device=movable.device),
    )
    flow.adapt(sample, 0.6 * (places % plain).to(rows.values) / (plain - 1))
    movable, linear = movable & (places >= plain)[:, None], flow.select(places[:1])
    look = replace(
        stage, name="trying a linear mixing", max_steps=min(LINEAR_STEPS, 1 + stage.max_steps // 8)
    )
    _, offsets, losses = _train(flow, rows, movable, pairs, look)
    if losses.min() > stage.curves[-flow.copies].losses[0] - LINEAR_TOLERANCE:
        return [(linear, offsets[0])] * keep
    tasks = [
        partial(_train, flow.select(group), rows, movable[group], pairs)
        for group in groups(flow, flow.copies)
    ]
    trained, shifts, ends = zip(*spread(tasks, stage, rows.values.device), strict=True)
    flow, offsets, losses = Flow.joined(trained), torch.cat(shifts), torch.cat(ends)
    # Offsets must gain more than chance to displace a flow without. The best fit goes on anyway, and SVI decides.
    best = (losses + CHANCE * movable.any(1)).argsort()[:keep]
    best = best if losses.argmin() in best else torch.cat([best, losses.argmin()[None]])
    return [(flow.select(k[None]), offsets[k]) for k in best]


def _batch_size(rows: Rows) -> int:
    least = max(4 * rows.values.shape[1] + 16, min(LEAST_BATCH, BATCH_ROWS // len(rows.sizes)))
    return min(BATCH, rows.batch_size(BATCH_ROWS, least))


@dataclass(frozen=True)
class Regressions:
    """For each copy and environment: each coordinate is linear in those before it, plus a t error.

    That holds for the latents of any linear SCM, in a causal order. Values are (C, E, n, rows).
    """

    linear: Tensor  # (C, E, n, n), lower triangular: with ``shift``, it gives errors of scale 1
    shift: Tensor

    @classmethod
    def plain(cls, y: Tensor, weights: Tensor | float = 1.0) -> Self:
        """By least squares, with (C, E, 1, rows) weights whose mean is 1."""
        centred = y - (mean := (y * weights).mean(-1, keepdim=True))
        root = torch.linalg.cholesky_ex(centred * weights @ centred.mT / y.shape[-1])[0]
        linear = torch.linalg.inv_ex(root)[0]
        return cls(linear, -linear @ mean)

    @classmethod
    def weighted(cls, y: Tensor, weights: Tensor) -> Self:
        """Likewise, with each coordinate's own weights. Many coordinates share their mean, at 1 / n of the cost."""
        if y.shape[2] > MAX_FULL:
            return cls.plain(y, weights.mean(2, keepdim=True) / weights.mean((2, 3), keepdim=True))
        weights = (weights / weights.sum(-1, keepdim=True))[..., None, :]
        means = y[:, :, None] @ weights.mT
        centred = y[:, :, None] - means
        inverse = torch.linalg.inv_ex(torch.linalg.cholesky_ex(centred * weights @ centred.mT)[0])[0]
        linear = inverse.diagonal(dim1=2, dim2=3).mT
        return cls(linear, -(linear * means[..., 0]).sum(-1, keepdim=True))

    def of(self, environment: int) -> "Regressions":
        return Regressions(self.linear[:, environment, None], self.shift[:, environment, None])

    def squares(self, y: Tensor) -> Tensor:
        """Of the errors."""
        return (self.linear @ y + self.shift).square()

    def log_prob(self, squares: Tensor, freedom: Tensor) -> Tensor:
        """(C, E, rows), for (C, 1, n, 1) degrees of freedom."""
        wide = freedom.double()
        constant = (((wide + 1) / 2).lgamma() - (wide / 2).lgamma() - (math.pi * wide).log() / 2).to(freedom)
        slopes = self.linear.diagonal(dim1=-2, dim2=-1)[..., None]
        return (constant + slopes.log() - (freedom + 1) / 2 * (squares / freedom).log1p()).sum(2)


def _from_standard(y: Tensor) -> Tensor:
    """(C,): the divergence from a standard normal of a normal with the moments of (C, E, n, rows) values."""
    u = pad(y.transpose(1, 2).flatten(2).clamp(-CLIP, CLIP), (0, 0, 0, 1), value=1.0)
    second = u @ u.mT / u.shape[-1]
    return (second.diagonal(dim1=1, dim2=2).sum(1) - torch.linalg.slogdet(second)[1]) / 2


def _train(
    flow: Flow, rows: Rows, movable: Tensor, pairs: Tensor, stage: Stage
) -> tuple[Flow, Tensor, Tensor]:
    training, held_out = rows[~rows.held_out], rows[rows.held_out]
    n_environments, batch, total = len(rows.sizes), _batch_size(rows), training.sizes.sum()
    # A covariance of many latents takes so many rows that a step can afford only some of the environments.
    some = (
        min(n_environments, BATCH_ROWS // batch) if flow.n > MAX_FULL and not len(pairs) else n_environments
    )
    shares, probe = training.sizes / total, training.batch(1000)
    weights, offsets, tails, outliers = (
        nn.Parameter(rows.values.new_zeros(flow.copies, *shape))
        for shape in ((len(pairs), flow.n + 1), (n_environments, flow.n), (flow.n, 1), (1, 1))
    )
    if movable.any():  # each copy starts from a draw of their prior, as the likelihood has many modes
        nn.init.normal_(offsets, std=1 / OFFSET_GAIN)
    module = nn.ModuleList(
        [flow, nn.ParameterList([offsets, tails, outliers, *[weights] * bool(len(pairs))])]
    )

    reweightings = REWEIGHTINGS if rows.values.abs().max() > FAR else 1

    def shifts() -> Tensor:
        return max(OFFSET_SCALES) * OFFSET_GAIN * offsets * movable[..., None]

    def unmix(x: Tensor, which: Tensor | slice = ALL) -> tuple[Tensor, Tensor]:
        """From (environments, rows, n) codes to (C, environments, n, rows) values."""
        y, log_det = flow((x - shifts()[:, which, None]).flatten(1, 2).mT)
        return y.unflatten(-1, x.shape[:2]).transpose(1, 2), log_det.unflatten(-1, x.shape[:2])

    def terms(base: Regressions, squares: Tensor, log_det: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        ordinary = base.log_prob(squares, freedom_of(tails)[:, None]) + log_det
        return with_outliers(ordinary, outlier_density(x), OUTLIER_MEAN + OUTLIER_SCALE * outliers)

    def reweighted(y: Tensor, log_det: Tensor, x: Tensor) -> tuple[Regressions, Tensor, Tensor, Tensor]:
        """By EM: the regressions, the rows' weights in them, their chances of being no outlier, and their density."""
        y, log_det, freedom = y.detach(), log_det.detach(), freedom_of(tails.detach())[:, None]
        base = Regressions.plain(y)
        for _ in range(reweightings):
            squares = base.squares(y)
            ordinary, outlying = terms(base, squares, log_det, x)
            shares = (ordinary - outlying).detach().sigmoid().clamp(min=1e-6)
            weights = shares[:, :, None] * (freedom + 1) / (freedom + squares)
            base = Regressions.weighted(y, weights)
        return base, weights, shares, ordinary.logaddexp(outlying)

    def loss() -> Tensor:
        which = torch.randperm(n_environments, device=total.device)[:some] if some < n_environments else ALL
        y, log_det = unmix(x := training.batch(batch, which), which)
        confusion = (
            CONTRAST_WEIGHT * contrast(y[:, pairs], weights).sum(-1) * 2 / n_environments if len(pairs) else 0
        )
        base, own, ordinary, log_density = reweighted(y, log_det, x)
        # With the regressions at their best, the volumes alone have the likelihood's gradient in the flow.
        log_volume = (own * base.squares(y)).mean(-1, keepdim=True).log().sum(2) / 2
        volumes = ordinary * (log_volume - log_det)
        misfit = (volumes - log_density).mean(-1) @ shares[which] * (n_environments / some)
        penalty = flow.penalty() + (OFFSET_GAIN * offsets).square().sum((1, 2)) / 2
        return (misfit + confusion + penalty / total + STANDARDISING_WEIGHT * _from_standard(y)).sum()

    def held_out_loss() -> Tensor:
        y, log_det = unmix(probe)
        base, densities = reweighted(y, log_det, probe)[0], []
        for e, x in enumerate(held_out.by_environment(held_out.values.T)):
            y, log_det = unmix(x.T[None], slice(e, e + 1))
            densities.append(torch.logaddexp(*terms(base.of(e), base.of(e).squares(y), log_det, x.T)))
        return robust_loss(torch.cat(densities, -1)[:, 0], held_out, shares)

    losses = train(module, loss, held_out_loss, stage)
    return flow, shifts().detach(), losses
