"""The orders that neural mechanisms are first fitted under."""

import torch
from torch import Tensor

from ..._model.graphs import MAX_LISTED, complete_dags
from ..initialise.pairs import paired_heads
from ..rows import Rows
from .field import unmix
from .heads import elbo, fit_heads, likely_order, order_heads
from .hypotheses import Hypotheses, convention
from .ordering import Ordering, dependence
from .start import Start

PAIR_ROWS = 4000  # an environment


@torch.no_grad()
def openings(start: Start, rows: Rows, count: int) -> Hypotheses:
    """The complete DAGs that linear mechanisms favour, with standardised heads. Beyond five latents there is one."""
    layout, moments = start.layout, start.moments[start.leading]
    sample = rows[start.kept].batch(PAIR_ROWS)
    y = start.flow(sample.flatten(0, 1).T, start.leading)[0].unflatten(-1, sample.shape[:2]).transpose(1, 2)
    if layout.n > MAX_LISTED:
        graphs = likely_order(moments.after(start.heads), layout)[None]
        heads = fit_heads(moments, start.heads, graphs.expand(len(start.heads), -1, -1), layout)[:, None]
        heads = paired_heads(y, heads, layout)
        graphs = torch.as_tensor(ordering_of(start, heads[:, 0], rows).graph[None], device=heads.device)
    else:
        graphs = torch.as_tensor(complete_dags(layout.n), device=start.heads.device)
        each = [start.moments[flow[None]] for flow in start.leading]
        heads = order_heads(moments, start.heads, layout)
        fits = torch.stack([elbo(m, h, graphs, layout) for m, h in zip(each, heads, strict=True)]).mean(0)
        allowed = (graphs >= torch.as_tensor(layout.graph_prior.required, device=graphs.device)).all((1, 2))
        best = fits.masked_fill(~allowed, -torch.inf).argsort(descending=True)[
            : min(count, int(allowed.sum()))
        ]
        graphs, heads = graphs[best], paired_heads(y, heads[:, best], layout)
    graphs = graphs & torch.as_tensor(~layout.graph_prior.forbidden, device=graphs.device)
    found = Hypotheses(graphs, heads, start.leading[:, None].expand(heads.shape[:2]))
    return found.rescaled(*convention(start.flow, found, rows, torch.zeros_like(rows.held_out), layout))


def ordering_of(start: Start, heads: Tensor, rows: Rows) -> Ordering:
    """From the latents under one head a restart."""
    latents = unmix(start.flow.select(start.leading), heads, rows)[0]
    return Ordering(dependence(latents, start.layout), start.layout.graph_prior.required)
