"""The search up to five latents: score every DAG on frozen flows, and pick those worth a flow of their own."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._model.conjugate import log_evidence
from ..._model.graphs import complete_dags, parent_codes
from ..evidence import EXAGGERATION
from ..hypotheses import Hypotheses
from ..layout import Layout
from ..moments import Moments
from .heads import elbo, fit_heads, scores

SHORTLIST = 600  # more than the 543 DAGs on four latents


def search(
    moments: Moments,
    flows: Tensor,
    starts: Tensor,
    layout: Layout,
    temperature: float,
    first: Iterable[Tensor],
    progress: bool,
) -> Hypotheses:
    """Score all DAGs on the given copies of the flow, and fit a head to each of the best.

    ``starts`` has a rough head for each copy. The graphs in ``first`` come first, whatever they score.
    """
    device = layout.targets.device
    dags, log_prior = layout.graph_prior.allowed()
    with tqdm(desc="searching graphs", bar_format="{desc}", leave=False, disable=not progress):
        by_order = order_heads(moments[flows], starts, layout)
    screened = [
        _screen(moments[flow[None]], heads, dags, layout, temperature)
        for flow, heads in zip(flows, by_order, strict=True)
    ]
    rough = torch.stack([score for score, _ in screened]) + torch.as_tensor(log_prior, device=device)
    graphs = torch.as_tensor(dags, device=device)
    required = [int((graphs == graph).all((1, 2)).nonzero()) for graph in first]
    ranked = rough.log_softmax(-1).logsumexp(0).argsort(descending=True)[:SHORTLIST].tolist()
    chosen = list(dict.fromkeys(required + ranked))

    flow_of = flows[:, None].expand(-1, len(chosen))
    starts = torch.cat([start[chosen] for _, start in screened])
    heads = fit_heads(moments[flow_of.flatten()], starts, graphs[chosen].repeat(len(flows), 1, 1), layout)
    return Hypotheses(graphs[chosen], heads.unflatten(0, flow_of.shape), flow_of)


def contenders(found: Hypotheses, moments: Moments, layout: Layout, temperature: float, count: int) -> Tensor:
    """Which graphs to refine: the leader, then its closest rivals.

    A rival is the best graph that disagrees with the leader about some edge, or the best with some smaller
    number of edges. They are ranked with the evidence discounted, which puts doubtful edges first.
    """
    plain, discounted = (
        scores(found, moments, layout, t).log_softmax(-1).logsumexp(0)
        for t in (temperature, EXAGGERATION * temperature)
    )
    leader = int(plain.argmax())
    edges = found.graphs.sum((1, 2))
    disputes = (found.graphs != found.graphs[leader]).flatten(1).T
    sparser = edges == torch.arange(int(edges[leader]), device=edges.device)[:, None]
    groups = torch.cat([disputes, sparser])
    rivals = torch.where(groups, plain, -torch.inf).argmax(1)[groups.any(1)]
    rivals = rivals[discounted[rivals].argsort(descending=True)]
    others = plain.argsort(descending=True) if len(plain) <= count else rivals[:0]
    return rivals.new_tensor(list(dict.fromkeys([leader, *rivals.tolist(), *others.tolist()]))[:count])


def _screen(
    moments: Moments, heads: Tensor, dags: np.ndarray, layout: Layout, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each DAG's best ELBO over these heads of all complete DAGs, and the linear part of that head.

    Given a head the ELBO is a sum over latents, so a table of 2ⁿ parent sets serves every DAG.
    """
    n, device = dags.shape[-1], layout.targets.device
    latent = moments.after(heads)
    members = (torch.arange(1 << n, device=device)[:, None] >> torch.arange(n, device=device) & 1).bool()
    parent_sets = members[:, :, None] & ~torch.eye(n, dtype=torch.bool, device=device)
    table = log_evidence(latent.scatter[:, None] / temperature, parent_sets, layout.targets)
    codes = torch.as_tensor(parent_codes(dags), device=device)
    totals = latent.log_det[:, None] / temperature + sum(table[:, codes[:, j], j] for j in range(n))
    best, order = totals.nan_to_num(-torch.inf).max(0)
    return best, heads[order, :, :n]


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
