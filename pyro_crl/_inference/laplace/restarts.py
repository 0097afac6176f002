"""The Laplace approximation at a restart's estimate, and the posterior over targets that goes with it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model import conjugate
from ..._model.residual import random_frequencies
from ..draws import Draws
from ..estimate import Estimate
from ..layout import Layout
from ..moments import Moments
from ..targets import weigh_targets
from .approximation import Laplace, Prior, approximate
from .saturated import Saturated

FIRST_SCALES = {"drift": 0.05, "offsets": 0.15}  # under which the search for the mode sets out


def at_restart(estimate: Estimate, restart: int, draws: Draws, former: Prior | None) -> Laplace:
    """Give the restart's mixing a residual layer, and climb from the scales of a ``former`` approximation."""
    point, layout = estimate.points[restart], estimate.layout
    point = replace(point, instruments=point.offsets.new_zeros(len(point.offsets), draws.scores.shape[-1]))
    head, n = point.residual, layout.n
    affine = Saturated(draws, estimate.flow_of(restart), head.new_zeros(0, n + 1), layout.targets)
    pooled = Moments(affine.scatter(point).sum(0), head.new_zeros(()))
    spreads = pooled.gaussians()[1].diagonal().sqrt()
    frequencies = random_frequencies(head / spreads[:, None])
    point = replace(point, residual=pad(head, (0, len(frequencies))))

    mean = point.like(*map(torch.zeros_like, point.flat()))
    edges = torch.as_tensor(~layout.graph_prior.forbidden.T, device=head.device)
    fixed = replace(mean, residual=point.residual), layout.targets, edges, spreads, estimate.movable
    if former is None:
        prior = Prior(*fixed, head.new_ones(n), **FIRST_SCALES)
    else:
        prior = Prior(*fixed, former.factors, former.drift, former.offsets)
    return approximate(replace(affine, frequencies=frequencies), prior, point)


def target_posterior(fit: Laplace, graph: Tensor, layout: Layout) -> Tensor:
    """(E, T) log-probabilities of the candidates, given the latents and a graph.

    A drift of scale s adds s² to the variance 1 / N of an environment's moments. So once it is integrated out, the
    moments of a latent hold the information of N / (1 + N s²) rows.
    """
    scatter, variances = fit.model.scatter(fit.point), (fit.prior.drift * fit.prior.factors).square()
    each = scatter / (1 + scatter[:, -1:, -1:] * variances[:, None, None, None])
    return weigh_targets(conjugate.target_gains(each, graph, layout.targets).diagonal(dim1=0, dim2=2), layout)
