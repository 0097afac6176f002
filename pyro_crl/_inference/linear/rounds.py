"""Search and refinement in turn, until refining does not change the leading graph."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._model import conjugate
from ..._model.graphs import MAX_LISTED
from ..effort import Effort
from ..evidence import Evidence, pool
from ..hypotheses import Hypotheses, Outcome, convention
from ..layout import Layout
from ..misfit import overdispersion
from ..moments import Moments, measure
from ..refine import refine
from ..rows import Rows
from ..start import Start, temperature_of
from ..targets import weigh_targets
from ..training import Stage
from .climb import search_large
from .heads import fit_heads, scores
from .search import contenders, search

OVERTAKEN = 2.5  # nats by which the leader must have fallen behind, to call for another round
USUAL_MISFIT = 2.5  # the overdispersion that flows leave when the assumptions hold
RETARGETS = 2  # times that a search is repeated because its leader calls for other targets
# The rows that tempering leaves an environment: errors that fake an edge are too small to fake a target.
TARGET_ROWS = 30


@dataclass(frozen=True)
class Standing:
    """The hypotheses on those flows. The first ``refined`` graphs had flows of their own."""

    start: Start
    hypotheses: Hypotheses
    evidence: Evidence
    targets: Tensor
    refined: int
    settled: bool


def compete(start: Start, rows: Rows, exact: Rows, effort: Effort, stage: Stage) -> Outcome:
    """Take the warm flows to the final hypotheses and their weights. ``exact`` are the rows as given."""
    standing = _take_stock(start, None, stage.progress)
    for number in range(effort.rounds):
        named = stage.named(f"SVI, round {number + 1}")
        standing = _take_stock(*_refine(standing, rows, effort.contenders, named), stage.progress)
        pooled = standing.evidence.pooled
        overtaken = 0 < standing.refined < len(pooled) and pooled.max() - pooled[0] > OVERTAKEN
        if standing.settled and not overtaken:  # a clear new leader has new rivals
            break
    return _conclude(standing, exact)


def _take_stock(start: Start, refined: Hypotheses | None, progress: bool) -> Standing:
    standing = _search(start, refined, progress)
    for _ in range(RETARGETS):
        choice = pool(standing.targets).argmax(1)
        if torch.equal(choice, start.layout.choice):
            break
        layout, order = start.layout.choosing(choice)
        start = replace(start, heads=start.heads[:, order], layout=layout)
        standing = _search(start, None, progress)
    return standing


def _search(start: Start, refined: Hypotheses | None, progress: bool) -> Standing:
    moments, layout, temperature = start.moments, start.layout, start.temperature
    if layout.n > MAX_LISTED:
        found, evidence = search_large(moments, start.leading, start.heads, layout, temperature)
        count, settled = 0, refined is not None and evidence.confirms(refined.graphs[0])
    else:
        first = () if refined is None else refined.graphs
        found = search(moments, start.leading, start.heads, layout, temperature, first, progress)
        found = found if refined is None else _best_of(refined, found, moments, layout)
        evidence = Evidence.over(found.graphs, scores(found, moments, layout, temperature), temperature)
        count, settled = len(first), bool(evidence.pooled.argmax() < len(first))
    best = evidence.pooled.argmax()
    scatter = moments[found.flow_of[:, best]].after(found.heads[:, best]).scatter
    scatter = scatter / min(temperature, max(1, scatter[0, :, -1, -1].median().item() / TARGET_ROWS))
    gains = conjugate.target_gains(scatter, found.graphs[best], layout.targets)
    return Standing(start, found, evidence, weigh_targets(gains, layout), count, settled)


def _refine(before: Standing, rows: Rows, count: int, stage: Stage) -> tuple[Start, Hypotheses]:
    """Give the contenders flows of their own, each from its restart's best."""
    start, layout, restarts = before.start, before.start.layout, len(before.start.leading)
    if layout.n > MAX_LISTED:
        best = before.evidence.pooled.argmax()
        graphs, heads = before.hypotheses.graphs[best, None], before.hypotheses.heads[:, best]
    else:
        chosen = before.hypotheses[
            contenders(before.hypotheses, start.moments, layout, start.temperature, count)
        ]
        graphs, heads = chosen.graphs, chosen.heads.flatten(0, 1)
    source, repeated = start.leading.repeat_interleave(len(graphs)), graphs.repeat(restarts, 1, 1)
    flow, moments = start.flow.select(source), start.moments[source]
    heads = fit_heads(moments, heads, repeated, layout)
    mechanisms = conjugate.posterior(moments.after(heads).scatter, repeated, layout.targets)
    heads = refine(flow, heads, repeated, "linear", mechanisms, rows[start.kept], layout, restarts, stage)[0]

    moments, kept = measure(flow, rows)
    heads = fit_heads(moments, heads, repeated, layout)
    own = torch.arange(len(source), device=source.device).view(restarts, -1)
    refined = Hypotheses(graphs, heads.unflatten(0, own.shape), own)
    leading = own.gather(1, scores(refined, moments, layout, start.temperature).argmax(1, keepdim=True))[:, 0]
    misfit = min(overdispersion(moments[copy[None]], layout) for copy in leading)
    temperature = max(temperature_of(flow, leading, moments, rows[kept]), misfit / USUAL_MISFIT)
    return Start(flow, moments, kept, leading, heads[leading], layout, temperature), refined


def _best_of(refined: Hypotheses, found: Hypotheses, moments: Moments, layout: Layout) -> Hypotheses:
    """Give the first graphs their own flows, unless the leader's suits them better.

    Either fit is a lower bound on what the graph can reach, so a leader's luck in training is shared.
    """
    count = len(refined.graphs)
    better = scores(refined, moments, layout, 1) > scores(found, moments, layout, 1)[:, :count]
    heads, flow_of = found.heads.clone(), found.flow_of.clone()
    heads[:, :count][better] = refined.heads[better]
    flow_of[:, :count][better] = refined.flow_of[better]
    return Hypotheses(found.graphs, heads, flow_of)


@torch.no_grad()
def _conclude(standing: Standing, rows: Rows) -> Outcome:
    """Keep the graphs that matter, and set their mechanisms in closed form."""
    start, layout = standing.start, standing.start.layout
    order = standing.evidence.worth_keeping(standing.refined)
    by_fit = scores(standing.hypotheses[order[:1]], start.moments, layout, 1)[:, 0].argsort(descending=True)
    found = standing.hypotheses[order].restarts(by_fit)
    found = found.rescaled(*convention(start.flow, found, rows, start.kept, layout))
    scatters = (start.moments[f].after(h).scatter for h, f in zip(found.heads, found.flow_of, strict=True))
    mechanisms = tuple(
        conjugate.posterior(s / start.temperature, found.graphs, layout.targets) for s in scatters
    )
    evidence = standing.evidence.select(by_fit, order, standing.hypotheses.graphs)
    targets = standing.targets[by_fit]
    return Outcome(
        "linear", start.flow, layout, found, mechanisms, evidence, targets, start.kept, standing.settled
    )
