"""The affine head that turns a flow's output into the latents of one graph, were its mechanisms linear."""

import numpy as np
import torch
from torch import Tensor

from ..._model.conjugate import log_evidence
from ..._model.graphs import complete_dags
from ..initialise.bfgs import minimise
from ..layout import Layout
from ..moments import Moments

TOLERANCE = 0.002  # nats
STEPS = 30  # a latent


def standardised(heads: Tensor, moments: Moments, layout: Layout) -> Tensor:
    """Shift and scale K heads, with or without their offsets, to mean 0 and variance 1 in the reference rows."""
    mean, covariance = layout.reference(moments)
    linear = heads[..., : layout.n]
    linear = linear * (linear @ covariance * linear).sum(-1, keepdim=True).rsqrt()
    return torch.cat([linear, -linear @ mean], -1)


def elbo(moments: Moments, heads: Tensor, graphs: Tensor, layout: Layout) -> Tensor:
    """log p(rows | graph, flow, head): the ELBO of each graph, once its mechanisms' guide is at its best."""
    latent = moments.after(heads)
    return log_evidence(latent.scatter, graphs, layout.targets).sum(-1) + latent.log_det


def fit_heads(moments: Moments, start: Tensor, graphs: Tensor, layout: Layout) -> Tensor:
    """Climb from each start to the head with the best ELBO for its graph and moments."""
    n = graphs.shape[-1]
    start = standardised(start, moments, layout)[..., :n]
    rows = moments.scatter[0, :, -1, -1].sum().item()

    def heads(change: Tensor, first: Tensor, own: Moments) -> Tensor:
        return standardised(first + change.view(-1, n, n) @ first, own, layout)

    def loss(change: Tensor, which: Tensor) -> Tensor:
        own = moments[which]
        return -elbo(own, heads(change, start[which], own), graphs[which], layout) / rows

    best = minimise(loss, torch.zeros_like(start).flatten(1), TOLERANCE / rows, STEPS * max(n, 5))
    return heads(best, start, moments)


def order_heads(moments: Moments, rough: Tensor, layout: Layout) -> Tensor:
    """(R, n!) heads, for each flow and the complete DAG of each order. They have local optima, so several start."""
    n = layout.targets.shape[1]
    complete = torch.as_tensor(complete_dags(n), device=layout.targets.device)
    whitening = torch.linalg.cholesky(layout.reference(moments)[1]).inverse()
    count = max(2, 32 // len(complete))
    starts = torch.randn(len(rough), len(complete), count, n, n).to(whitening) @ whitening[:, None, None]
    starts[:, :, 0] = rough[:, None, :, :n]

    graphs = complete.repeat_interleave(count, 0).repeat(len(rough), 1, 1)
    each = moments[torch.arange(len(rough), device=graphs.device).repeat_interleave(len(complete) * count)]
    heads = fit_heads(each, starts.flatten(0, 2), graphs, layout)
    best = elbo(each, heads, graphs, layout).nan_to_num(-torch.inf).view(-1, count).argmax(1)
    return heads[count * torch.arange(len(best), device=best.device) + best].unflatten(0, starts.shape[:2])


def likely_order(latents: Moments, layout: Layout) -> Tensor:
    """The complete DAG of a likely order: next comes the latent that those still to come move the least."""
    mean, covariance = latents.gaussians()
    mean, variance = mean[..., 0], covariance.diagonal(dim1=-2, dim2=-1)
    if layout.observational is None:
        usual_mean, usual_variance = (_median(x, layout.targets) for x in (mean, variance))
    else:
        usual_mean, usual_variance = (
            mean[:, layout.observational, None],
            variance[:, layout.observational, None],
        )
    ratio = variance / usual_variance
    moved = ((mean - usual_mean).square() / usual_variance + ratio - 1 - ratio.log()).mean(
        0
    ) * ~layout.targets
    moves = (layout.targets.T.to(moved) @ moved).cpu().numpy()
    moves[layout.graph_prior.required] = np.inf
    place, left = np.zeros(layout.n, int), list(range(layout.n))
    for k in range(layout.n):
        place[left.pop(moves[np.ix_(left, left)].max(0).argmin())] = k
    return torch.as_tensor(place[:, None] < place, device=mean.device)


def _median(values: Tensor, targets: Tensor) -> Tensor:
    """Each latent's usual (R, E, n) value, over the environments that leave it alone, if any do."""
    return values.masked_fill(targets & ~targets.all(0), torch.nan).nanmedian(1, keepdim=True).values
