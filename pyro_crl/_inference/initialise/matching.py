"""A first estimate of the saturated model, from the means and covariances of a flow's output."""

import torch
from torch import Tensor

from ..laplace.parameters import Parameters
from ..layout import Layout
from ..moments import Moments
from .targets import noise_terms, to_latents


def discount(moments: Moments) -> float:
    """How many rows count as one in the search for a start, where a warm flow's error must not pass for a target.

    However many rows there are, that error leaves an environment's moments no more exact than about 1,250 rows would.
    """
    return 4 + moments.scatter[0, :, -1, -1].max().item() / 1250


def match(moments: Moments, offsets: Tensor, layout: Layout) -> list[Parameters]:
    """For each restart, under the layout's targets."""
    return [_match(moments[r : r + 1], own.double(), layout) for r, own in enumerate(offsets)]


def _match(moments: Moments, offsets: Tensor, layout: Layout) -> Parameters:
    n, (mean, covariance) = layout.n, (x[0] for x in moments.gaussians())
    noise = noise_terms(moments, layout, discount(moments))
    head = to_latents(noise, covariance, layout)
    head = head * (noise @ head.inverse()).diagonal()[:, None]
    counts = ~layout.targets * moments.scatter[0, :, -1, -1:] + 1e-9
    usual = ((noise @ mean)[..., 0] * counts).sum(0) / counts.sum(0)
    head = torch.cat([head, -(head @ torch.linalg.solve(noise, usual))[:, None]], 1)
    return Parameters(
        residual=head,
        tails=head.new_zeros(n),
        outliers=head.new_zeros(1),
        noise=head[:, :0],
        weights=(torch.eye(n).to(head) - noise @ head[:, :n].inverse()).fill_diagonal_(0),
        interventions=marginals(moments.after(head[None])),
        drift=head.new_zeros(len(mean), n, n + 1),
        offsets=offsets,
    )


def marginals(latents: Moments) -> Tensor:
    """(E, n, 2): each latent's law in each environment, were it the target."""
    mean, covariance = (x[0] for x in latents.gaussians())
    slope = covariance.diagonal(dim1=-2, dim2=-1).rsqrt()
    return torch.stack([slope.log(), mean[..., 0] * slope], -1)
