"""The Laplace approximation at a restart's estimate, and the posterior over targets that goes with it."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model import conjugate
from ..._model.drift import freedom_of
from ..._model.residual import random_frequencies
from ..estimate import Estimate
from ..initialise.matching import marginals
from ..layout import Layout
from ..moments import Moments
from ..proposals import Draws
from .approximation import STEPS, Approximation, Laplace, Prior
from .saturated import Saturated

MOST_INFLATION = 30.0  # that of a few thousand t₃ values, as a sample's kurtosis is finite


def approximate(estimate: Estimate, restart: int, draws: Draws) -> Approximation:
    """Give the restart's mixing a residual layer, and expand around the mode.

    Draws of noisy rows hold only near the estimate that they were drawn for, so there the expansion stays.
    """
    laplace = expand(estimate, restart, draws)
    if not draws.exact:
        return Approximation.of(laplace)
    found = Approximation.of(laplace.climbed())
    if found.best.offsets > estimate.offset_scale:
        laplace = found.laplace
        return Approximation.of(
            replace(laplace, prior=replace(laplace.prior, offsets=found.best.offsets)).climbed()
        )
    return found


def expand(estimate: Estimate, restart: int, draws: Draws, bends: bool = True) -> Laplace:
    """At the estimate itself. Unless it ``bends``, the residual layer is affine."""
    point, layout, n = estimate.points[restart], estimate.layout, estimate.layout.n
    head = point.residual
    affine = Saturated(draws, estimate.flow_of(restart), head.new_zeros(0, n + 1), layout.targets)
    spreads = Moments(affine.scatter(point).sum(0), head.new_zeros(())).gaussians()[1].diagonal().sqrt()
    frequencies = random_frequencies(head / spreads[:, None]) if bends else affine.frequencies
    instruments = head.new_zeros(len(layout.targets), draws.scores.shape[1])
    point = replace(point, residual=pad(head, (0, len(frequencies))), instruments=instruments)

    mean = replace(point.like(*map(torch.zeros_like, point.flat())), residual=point.residual)
    # One normal stands for the weights' prior. As that has heavy tails, a large weight gets a scale of its own size.
    edges = (1 + point.weights.square()).sqrt() * torch.as_tensor(
        ~layout.graph_prior.forbidden.T, device=head.device
    )
    prior = Prior(
        mean, layout.targets, edges, spreads, layout.movable, head.new_ones(n), 0.0, estimate.offset_scale
    )
    return Laplace.at(replace(affine, frequencies=frequencies), prior, point)


def under_graph(laplace: Laplace, graph: Tensor, offsets: float) -> Laplace:
    """At the mode of the model that has only this graph's edges, and this scale of the offsets."""
    prior = replace(laplace.prior, edges=laplace.prior.edges * graph.T, offsets=offsets)
    point, eye = prior.allowing(laplace.point), torch.eye(len(graph)).to(prior.edges)
    # One start keeps the noise terms as they are, and the other is the approximation's own answer.
    point = replace(
        point,
        residual=torch.linalg.solve(eye - point.weights, (eye - laplace.point.weights) @ point.residual),
    )
    latents = Moments(laplace.model.scatter(point)[None], eye.new_zeros(1))
    starts = replace(point, interventions=marginals(latents)), laplace.mean(prior)
    start = max(starts, key=lambda point: laplace.model.log_likelihood(point) + prior.log_prob(point))
    return Laplace.at(laplace.model, prior, start).climbed(2 * STEPS)


def target_posterior(found: Approximation, layout: Layout) -> Tensor:
    """(E, T) log-probabilities of the candidates under the saturated model, given the latents and usual mechanisms.

    Heavy tails make the variance of an environment's moments c / N, and a drift of scale s adds s². So they hold the
    information of N / (c + N s²) normal rows.
    """
    point, candidates = found.laplace.point, layout.candidates
    inflation = (
        1 + 30 / (freedom_of(point.tails).min() - 2) ** 2
    )  # (kurtosis − 1) / 2, where that is finite, roughly
    scatter = found.laplace.model.scatter(point)
    scatter = scatter / (inflation.clamp(max=MOST_INFLATION) + scatter[:, -1:, -1:] * found.best.drift**2)
    eye, rows = torch.eye(layout.n).to(scatter), scatter[:, -1, -1:]
    squares = ((eye - point.weights) @ scatter[:, :-1, :-1] * (eye - point.weights)).sum(-1)
    usual = -(squares + rows * math.log(2 * math.pi)) / 2
    gains = (conjugate.intervened_evidence(scatter) - usual) @ candidates.T.to(scatter)
    feedback = torch.linalg.slogdet(eye - point.weights * ~candidates[..., None])[1]
    return layout.weigh(gains + rows * feedback).log_softmax(-1)
