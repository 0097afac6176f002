"""The affine head that turns a flow's output into the latents of one hypothesis."""

import torch
from torch import Tensor

from ..._model.conjugate import log_evidence
from ..bfgs import minimise
from ..hypotheses import Hypotheses
from ..layout import Layout
from ..moments import Moments
from .faint import allowance

TOLERANCE = 0.002  # nats
STEPS = 30  # a latent


def standardised(heads: Tensor, moments: Moments, layout: Layout) -> Tensor:
    """Shift and scale K heads, with or without their offsets, to mean 0 and variance 1 in the reference rows."""
    mean, covariance = layout.reference(moments)
    linear = heads[..., : layout.n]
    linear = linear * (linear @ covariance * linear).sum(-1, keepdim=True).rsqrt()
    return torch.cat([linear, -linear @ mean], -1)


def elbo(moments: Moments, heads: Tensor, graphs: Tensor, layout: Layout, temperature: float = 1.0) -> Tensor:
    """log p(rows | graph, flow, head): the ELBO of each graph, once its mechanisms' guide is at its best."""
    latent = moments.after(heads)
    return (
        log_evidence(latent.scatter / temperature, graphs, layout.targets).sum(-1)
        + latent.log_det / temperature
    )


def scores(found: Hypotheses, moments: Moments, layout: Layout, temperature: float) -> Tensor:
    """(R, K) log-prior plus tempered evidence."""
    prior = torch.as_tensor(
        layout.graph_prior.of_graphs(found.graphs.cpu().numpy()), device=found.graphs.device
    )
    each = [
        elbo(moments[f], h, found.graphs, layout, temperature)
        + allowance(moments[f].after(h).scatter / temperature, found.graphs, layout.targets)
        for f, h in zip(found.flow_of, found.heads, strict=True)
    ]
    return prior + torch.stack(each)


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
