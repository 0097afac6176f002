"""A first estimate of the saturated model, from the means and covariances of a flow's output."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.flow import Flow
from ..._model.mixing import OFFSET_SCALES
from ..._model.sites import Sites
from ..._model.terms import Terms
from ..layout import Layout
from ..mode import Mode, intervened
from ..moments import Moments, measure
from ..rows import Rows
from ..space import weights_of
from .target_evidence import weigh_targets
from .targets import TRUSTED_ROWS, noise_terms, to_latents


def discount(moments: Moments) -> float:
    """How many rows count as one in the search for a start, where a warm flow's error must not pass for a target.

    However many rows there are, that error leaves an environment's moments no more exact than about 1,250 rows would.
    """
    return 4 + moments.scatter[0, :, -1, -1].max().item() / 1250


@torch.no_grad()
def match(flow: Flow, codes: Rows, offsets: Tensor, layout: Layout, possible: Terms) -> Mode:
    """For one flow and its (E, n) offsets, under the layout's targets. The mechanisms are linear, or nearly so."""
    moments, (terms, curves) = measure(flow, codes, offsets[None])[0], possible.within(layout.allowed).start()
    values = _match(moments, layout) | {"curves": curves, "offsets": offsets[:, None].double()}
    values["offset_scale"] = offsets.any() * (len(OFFSET_SCALES) - 1)
    units = standardising(moments.after(values["unmixing"][None]).scatter[0])
    return Mode(flow.requires_grad_(False), values, replace(terms, units=units), layout)


def perfect_targets(moments: Moments, layout: Layout) -> Layout:
    """Keep both of an environment's targets only if it fits better with both cut off from their parents.

    The search for targets lets a noise term change in any way, so a flow's error can pass for a second target. Later
    steps would bend the latents to suit a false one, but they find a missing one. So few rows are trusted here.
    """
    if (layout.targets.sum(1) < 2).all():
        return layout
    values = _match(moments, layout)
    scatter = moments.after(values["unmixing"][None]).scatter[0]
    scatter = scatter / (scatter[:, -1:, -1:] / TRUSTED_ROWS).clamp(min=1)
    within = (layout.candidates <= layout.targets[:, None]).all(-1)
    within &= layout.candidates.any(1) == layout.targets.any(1, keepdim=True)
    scores = weigh_targets(scatter, weights_of(values), layout)
    return layout.choosing(scores.where(within, -torch.inf).argmax(1))[0]


def standardising(scatter: Tensor) -> Tensor:
    """(..., 2, n): the latents' means over all rows, and their inverse standard deviations, from (..., E) scatters."""
    mean, covariance = Moments(scatter.sum(-3), scatter.new_zeros(())).gaussians()
    return torch.stack([mean[..., 0], covariance.diagonal(dim1=-2, dim2=-1).rsqrt()], -2)


def _match(moments: Moments, layout: Layout) -> Sites:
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
    weights = (torch.eye(n).to(head) - noise @ head[:, :n].inverse()).fill_diagonal_(0)
    return {"unmixing": head, "coefficients": pad(weights, (0, 1))} | marginals(moments.after(head[None]))


def marginals(latents: Moments) -> Sites:
    """Each latent's law in each environment, were it the target."""
    mean, covariance = (x[0] for x in latents.gaussians())
    return intervened(mean[..., 0], 1 / covariance.diagonal(dim1=-2, dim2=-1))
