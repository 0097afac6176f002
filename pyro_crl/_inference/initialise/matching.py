"""A first estimate of the saturated model, from the means and covariances of a flow's output."""

from dataclasses import replace

import torch
from torch import Tensor

from ..._model.flow import Flow
from ..._model.mixing import OFFSET_SCALES
from ..._model.terms import Terms
from ..estimate import Estimate, stacked
from ..laplace.parameters import Parameters
from ..layout import Layout
from ..moments import Moments, measure
from ..rows import Rows
from ..target_evidence import weigh_targets
from .targets import TRUSTED_ROWS, noise_terms, to_latents


def discount(moments: Moments) -> float:
    """How many rows count as one in the search for a start, where a warm flow's error must not pass for a target.

    However many rows there are, that error leaves an environment's moments no more exact than about 1,250 rows would.
    """
    return 4 + moments.scatter[0, :, -1, -1].max().item() / 1250


@torch.no_grad()
def match(flow: Flow, codes: Rows, offsets: Tensor, layout: Layout, possible: Terms) -> Estimate:
    """For each restart, under the layout's targets. The mechanisms are linear, or nearly so."""
    moments = measure(flow, codes, offsets)[0]
    possible = possible.to(moments.scatter)
    terms, curves = possible.within(layout.allowed).start()
    points = [_match(moments[r : r + 1], own.double(), curves, layout) for r, own in enumerate(offsets)]
    units = standardising(moments.after(stacked(points, "residual")).scatter)
    scale = max(OFFSET_SCALES) if offsets.any() else 0.0
    return Estimate(flow, points, replace(terms, units=units), possible, layout, scale)


def perfect_targets(moments: Moments, layout: Layout) -> Layout:
    """Keep both of an environment's targets only if it fits better with both cut off from their parents.

    The search for targets lets a noise term change in any way, so a flow's error can pass for a second target. Later
    steps would bend the latents to suit a false one, but they find a missing one. So few rows are trusted here.
    """
    if (layout.targets.sum(1) < 2).all():
        return layout
    empty = moments.scatter.new_zeros(0)
    point = _match(moments, empty.new_zeros(layout.targets.shape), empty, layout)
    scatter = moments.after(point.residual[None]).scatter[0]
    scatter = scatter / (scatter[:, -1:, -1:] / TRUSTED_ROWS).clamp(min=1)
    within = (layout.candidates <= layout.targets[:, None]).all(-1)
    within &= layout.candidates.any(1) == layout.targets.any(1, keepdim=True)
    scores = weigh_targets(scatter, point.weights, layout)
    return layout.choosing(scores.where(within, -torch.inf).argmax(1))[0]


def standardising(scatter: Tensor) -> Tensor:
    """(..., 2, n): the latents' means over all rows, and their inverse standard deviations, from (..., E) scatters."""
    mean, covariance = Moments(scatter.sum(-3), scatter.new_zeros(())).gaussians()
    return torch.stack([mean[..., 0], covariance.diagonal(dim1=-2, dim2=-1).rsqrt()], -2)


def _match(moments: Moments, offsets: Tensor, curves: Tensor, layout: Layout) -> Parameters:
    n, (mean, covariance) = layout.n, (x[0] for x in moments.gaussians())
    noise = noise_terms(moments, layout, discount(moments))
    head = to_latents(noise, covariance, layout)
    head = head * (noise @ head.inverse()).diagonal()[:, None]
    # Each latent is signed so that its anchor raises it, which a user's own mechanism may count on.
    rises = (head * (mean[layout.anchors] - layout.reference(moments)[0])[..., 0]).sum(1, keepdim=True)
    head, noise = (torch.where(rises < 0, -x, x) for x in (head, noise))
    counts = ~layout.targets * moments.scatter[0, :, -1, -1:] + 1e-9
    usual = ((noise @ mean)[..., 0] * counts).sum(0) / counts.sum(0)
    head = torch.cat([head, -(head @ torch.linalg.solve(noise, usual))[:, None]], 1)
    return Parameters(
        residual=head,
        tails=head.new_zeros(n),
        outliers=head.new_zeros(1),
        noise=head[:, :0],
        weights=(torch.eye(n).to(head) - noise @ head[:, :n].inverse()).fill_diagonal_(0),
        curves=curves,
        interventions=marginals(moments.after(head[None])),
        drift=head.new_zeros(len(mean), n, n + 1),
        offsets=offsets,
        escapes=offsets[:, :0],
    )


def marginals(latents: Moments) -> Tensor:
    """(E, n, 2): each latent's law in each environment, were it the target."""
    mean, covariance = (x[0] for x in latents.gaussians())
    slope = covariance.diagonal(dim1=-2, dim2=-1).rsqrt()
    return torch.stack([slope.log(), mean[..., 0] * slope], -1)
