"""A start for a latent that is almost a function of its parents.

Its rows lie close to a curved sheet, which a warm flow inflates and can't be trained out of. So new flows are trained
with curved mechanisms from the first step, in a causal order that the log density ratios suggest.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal, kl_divergence
from torch.nn.functional import pad

from ..._model.basis import Role
from ..._model.drift import HeavyTailed
from ..._model.flow import Flow
from ..._model.mixing import OUTLIER_MEAN, outlier_density, with_outliers
from ..._model.terms import Terms
from ..layout import Layout
from ..mode import Mode, intervened
from ..moments import Moments
from ..rows import Rows
from ..training import Stage, robust_loss, train
from .rewiring import rewirings

BATCH, LEAST_BATCH = 384, 24  # budgets: rows over all environments, and in each
# Nats a row, by which flows differ by chance. An edge that gains less is left for later steps.
EDGE_TOLERANCE = 0.1
ORDER_NOISE = 0.3  # in a log-divergence, so that latents which are nearly tied are tried in either order
# Budgets of successive halving: each round's share of the stage's steps, and the flows that it leaves.
HALVING = ((0.4, 12), (0.7, 4), (2.0, 2))
# Budgets: the other graphs that the best flow is taken to, the share of the steps for that, and the last round's share.
REWIRINGS, IMITATING, LAST_ROUND = 3, 0.6, 1.2


def divergences(moments: Moments, layout: Layout) -> Tensor:
    """(n,): the mean log density ratio of each latent's experiment to the other environments, in its own rows.

    An intervention on a root keeps the rows on every sheet. One on a latent that its parents almost fix leaves one.
    """
    mean, covariance = (x[0] for x in moments.gaussians())
    each = MultivariateNormal(mean[layout.anchors, None, :, 0], covariance[layout.anchors, None])
    ratios = kl_divergence(each, MultivariateNormal(mean[..., 0], covariance))
    others = ~layout.targets.T
    return (ratios * others).sum(1) / others.sum(1).clamp(min=1) * (layout.anchors >= 0)


def ordered_start(
    codes: Rows, layout: Layout, possible: Terms, divergences: Tensor, starts: int, stage: Stage
) -> list[Mode]:
    """The best two of some flows, each with its own order, and its own number of first latents that may be causes.

    On a sheet any latent predicts the others, so a flow that may take the wrong parent often bends to suit that. The
    best flow therefore comes with its rewirings. The second is there in case the first has folded the sheet.
    """
    places = divergences.log1p() + ORDER_NOISE * torch.randn(starts, layout.n).to(divergences)
    ranks = places.argsort(1).argsort(1)
    causes = torch.linspace(1, layout.n - 1, starts).round().to(ranks)[:, None]
    graphs = (ranks[:, :, None] < ranks[:, None]) & (ranks < causes)[..., None] & layout.allowed
    flow = Flow(starts, layout.n).to(codes.values)
    flow.adapt(
        codes[~codes.held_out].sample(16_384).flatten(0, 1).T, torch.linspace(0.3, 1, starts).to(codes.values)
    )
    terms = possible.within(layout.allowed)
    terms = terms[terms.role <= Role.SCALE]
    model = _Ordered(flow, graphs, layout.targets, terms)
    for length, left in HALVING:
        losses = _train(model, codes, _lasting(stage, length))
        model = model.select((losses + EDGE_TOLERANCE * model.graphs.sum((1, 2))).argsort()[:left])
    graphs = rewirings(model.graphs[0], model.log_slopes.detach()[0, 0].exp(), layout.allowed, REWIRINGS)
    teachers = model.select(pad(ranks.new_zeros(len(graphs)), (0, 1), value=1))
    model = _imitating(teachers, torch.cat([graphs, model.graphs[1:]]), codes, _lasting(stage, IMITATING))
    _train(model, codes, _lasting(stage, LAST_ROUND))
    return model.modes(layout)


def _lasting(stage: Stage, share: float) -> Stage:
    steps = round(share * stage.max_steps)
    return replace(stage, min_steps=steps, max_steps=steps)


class _Ordered(nn.Module):
    """Copies of a flow and an SCM. Here the latents are standardised, and each usual noise term has a scale."""

    def __init__(self, flow: Flow, graphs: Tensor, targets: Tensor, terms: Terms) -> None:
        super().__init__()
        copies, n = flow.copies, flow.n
        self.flow, self.graphs, self.targets = flow, graphs, targets
        self.terms = replace(terms, units=torch.arange(2.0)[:, None].repeat(1, n).to(terms.units))
        self.head = nn.Parameter(pad(torch.linalg.qr(torch.randn(copies, n, n)).Q, (0, 1)))
        self.coefficients = nn.Parameter(torch.zeros(copies, n, n + 1))
        self.log_slopes = nn.Parameter(torch.zeros(copies, 1, n))
        self.curves = nn.Parameter(torch.zeros(copies, len(terms), terms.size))
        self.interventions = nn.Parameter(torch.zeros(copies, len(targets), n, 2))
        self.tails = nn.Parameter(torch.zeros(copies, 1, n))
        self.outliers = nn.Parameter(torch.full((copies, 1, 1), OUTLIER_MEAN))
        self.to(graphs.device)

    def select(self, copy: Tensor) -> "_Ordered":
        selected = _Ordered(self.flow.select(copy), self.graphs[copy], self.targets, self.terms)
        selected.load_state_dict({name: value[copy] for name, value in self.state_dict().items()})
        return selected

    def _acting(self) -> tuple[Tensor, Tensor]:
        """The weights, with a row for each effect, and the terms' coefficients."""
        return self.coefficients[..., :-1] * self.graphs.mT, self.curves * self.terms.acting(self.graphs)[
            ..., None
        ]

    def forward(self, codes: Tensor, environment: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The (C, rows) log-densities of (rows, n) codes, their latents, and their noise terms."""
        (y, log_det), (weights, curves), targeted = (
            self.flow(codes.T),
            self._acting(),
            self.targets[environment],
        )
        z = pad(y.mT, (0, 1), value=1.0) @ self.head.mT
        residual = z - z @ weights.mT - self.coefficients[:, None, :, -1]
        noise, log_slope, _ = self.terms.to_noise(residual, z, curves[:, None], targeted)
        own_slope, own_mean = self.interventions[:, environment].unbind(-1)
        scales = torch.where(targeted, own_slope, self.log_slopes)
        noise = torch.where(targeted, z - own_mean, noise) * scales.exp()
        log_det = (
            log_det + (log_slope + scales).sum(-1) + torch.linalg.slogdet(self.head[..., :-1])[1][:, None]
        )
        density = HeavyTailed(self.tails).log_prob(noise).sum(-1) + log_det
        return torch.logaddexp(*with_outliers(density, outlier_density(codes), self.outliers[:, 0])), z, noise

    @torch.no_grad()
    def modes(self, layout: Layout) -> list[Mode]:
        """For latents whose usual residuals have mean 0 and variance 1."""
        (weights, curves), gains, n = self._acting(), self.log_slopes[:, 0].exp(), self.flow.n
        shifts = torch.linalg.solve(torch.eye(n).to(weights) - weights, self.coefficients[..., -1])
        (log_slope, mean), units = (
            self.interventions.unbind(-1),
            torch.stack([-shifts * gains, 1 / gains], 1).double(),
        )
        values = {
            "unmixing": (self.head - pad(shifts[..., None], (n, 0))) * gains[..., None],
            "tails": self.tails[:, 0],
            "outliers": self.outliers[:, 0, 0],
            "coefficients": pad(weights * gains[..., None] / gains[:, None], (0, 1)),
            "curves": curves
            * gains[:, self.terms.child, None].where((self.terms.role == Role.MEAN)[:, None], 1),
            "offsets": 0 * mean[:, :, None],
        }
        means, precisions = (
            (mean - shifts[:, None]) * gains[:, None],
            (2 * (log_slope - self.log_slopes)).exp(),
        )
        found = []
        for k in torch.arange(len(gains), device=gains.device):
            own = {name: x[k] for name, x in values.items()} | intervened(means[k], precisions[k])
            own = {name: x.double() for name, x in own.items()} | {"offset_scale": 0 * k}
            flow = self.flow.select(k[None]).requires_grad_(False)
            found.append(Mode(flow, own, replace(self.terms, units=units[k]), layout))
        return found


def _imitating(teachers: _Ordered, graphs: Tensor, rows: Rows, stage: Stage) -> _Ordered:
    """Copies with these graphs, trained to give the teachers' noise terms. The likelihood can't lead so far."""
    model = teachers.select(torch.arange(len(graphs), device=graphs.device))
    model.graphs = graphs
    training, batch = rows[~rows.held_out], rows.batch_size(BATCH, LEAST_BATCH)
    environment = torch.arange(len(rows.sizes), device=rows.values.device).repeat_interleave(batch)

    def losses(codes: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = teachers(codes.flatten(0, 1), environment)[2]
        return (model(codes.flatten(0, 1), environment)[2] - wanted).square().log1p().sum(-1).mean(-1)

    train(model, lambda: losses(training.batch(batch)).sum(), partial(losses, training.batch(batch)), stage)
    return model


def _train(model: _Ordered, rows: Rows, stage: Stage) -> Tensor:
    training, held_out, batch = rows[~rows.held_out], rows[rows.held_out], rows.batch_size(BATCH, LEAST_BATCH)
    total, environment = training.sizes.sum(), torch.arange(len(rows.sizes), device=rows.values.device)
    shares = (training.sizes / total / batch).repeat_interleave(batch)

    def loss() -> Tensor:
        log_density, z, _ = model(training.batch(batch).flatten(0, 1), environment.repeat_interleave(batch))
        mean = shares @ z
        # The rows say nothing of a latent's mean and scale, so this fixes them at no cost.
        units = mean.square() + (shares @ (z - mean[:, None]).square()).log().square() / 4
        return (units.sum(1) + model.flow.penalty() / total - log_density @ shares).sum()

    def held_out_loss() -> Tensor:
        parts = (each.split(len(shares)) for each in (held_out.values, held_out.environment))
        densities = torch.cat([model(*part)[0] for part in zip(*parts, strict=True)], 1)
        return robust_loss(densities, held_out, training.sizes / total)

    return train(model, loss, held_out_loss, stage)
