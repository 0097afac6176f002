"""Which graphs the next round of SVI refines."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..effort import Stages
from ..layout import Layout
from ..moments import Moments
from ..program import pool
from .evidence import EXAGGERATION
from .field import HOPELESS, Field
from .heads import elbo, fit_heads
from .hypotheses import Hypotheses
from .networks import EXTREME
from .survey import best_graphs
from .toggles import fit_toggles


def contenders(field: Field, count: int, wary: bool, stages: Stages) -> tuple[Hypotheses, Layout]:
    """What each hopeful graph's latents suggest: with the evidence discounted, first if ``wary``, and at face value.

    A flow bends to use the edges that it is given, so an edge can look needed on its own flow's latents though
    another flow does as well without it. So the first graph also runs without its weakest edge, and without the
    one that a new head best makes up for.
    """
    found, prior = field.hypotheses, field.layout.graph_prior
    behind = (field.scores.amax(1, keepdim=True) - field.scores).amin(0)
    hopeful = field.scores.mean(0).argsort(descending=True)
    hopeful = hopeful[behind[hopeful] < HOPELESS]
    copies = found.flow_of[field.scores[:, hopeful].argmax(0), hopeful]
    tables = fit_toggles(
        field.networks.family.kind,
        field.latents_of(copies),
        found.graphs[hopeful],
        field.layout.targets,
        field.temperature,
        stages.networks,
    )[0]
    proposals: dict[bytes, tuple[Tensor, Tensor, Tensor]] = {}

    def propose(graph: Tensor, parent: Tensor, heads: Tensor | None = None) -> None:
        heads = found.heads[:, parent] if heads is None else heads
        proposals.setdefault(graph.cpu().numpy().tobytes(), (graph, heads, found.flow_of[:, parent]))

    for discount in (EXAGGERATION, 1) if wary else (1, EXAGGERATION):
        for k, table in zip(hopeful, tables, strict=True):
            if len(proposals) < max(1, count - 2):
                propose(
                    best_graphs([table.at(discount * field.temperature)], prior, found.graphs[k], 1)[0], k
                )
    leader = next(iter(proposals.values()))[0]
    if len(proposals) < count:
        propose(tables[0].without_weakest(leader, prior.required), hopeful[0])
    if (known := len(proposals)) < count:
        for graph, heads in _without_an_edge(field, leader, hopeful[0]):
            if len(proposals) == known:
                propose(graph, hopeful[0], heads)

    graphs, heads, flow_of = (torch.stack(column) for column in zip(*proposals.values(), strict=True))
    layout, order = field.layout.choosing(pool(field.weigh_targets()).argmax(1))
    return Hypotheses(graphs[:, order][:, :, order], heads.transpose(0, 1)[:, :, order], flow_of.T), layout


def _without_an_edge(field: Field, graph: Tensor, parent: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The graph less each edge that may go, with (R, n, n + 1) heads refitted as if it were linear; the best first."""
    layout, heads = field.layout, field.hypotheses.heads[:, parent]
    spare = (graph.cpu() & ~torch.as_tensor(layout.graph_prior.required)).nonzero().tolist()
    values = (
        field.latents_of(field.hypotheses.flow_of[:, parent]).values.permute(1, 2, 0).clamp(-EXTREME, EXTREME)
    )
    moments = Moments.of(values, None, field.latents)
    identity = torch.eye(layout.n, layout.n + 1).to(heads).expand_as(heads)
    fits = []
    for i, j in spare:
        graphs = graph.repeat(len(heads), 1, 1)
        graphs[:, i, j] = False
        change = fit_heads(moments, identity, graphs, layout)
        refitted = change[..., :-1] @ heads + pad(change[..., -1:], (layout.n, 0))
        fits.append((elbo(moments, change, graphs, layout).mean().item(), graphs[0], refitted))
    return [(graph, heads) for _, graph, heads in sorted(fits, key=lambda fit: -fit[0])]
