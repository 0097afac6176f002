"""Choose among orders, prune each to a graph, and refine those until the leader stays."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from ..._model.graphs import MAX_LISTED
from ..._model.mechanisms import Kind
from ..._model.pointwise import PointGuide
from ..effort import Effort, Stages
from ..program import pool
from ..rows import Rows
from .contenders import contenders
from .evidence import Evidence, discount_luck
from .field import Field
from .hypotheses import Hypotheses, Outcome, convention
from .networks import Networks
from .openings import openings
from .start import Start
from .survey import survey
from .toggles import Toggles, fit_toggles
from .tournament import tournament

LISTED = 200  # graphs of up to five latents that are kept, at most


def compete(family: Kind, start: Start, rows: Rows, exact: Rows, effort: Effort, stages: Stages) -> Outcome:
    """Take the warm flows to the final hypotheses and their weights. ``exact`` are the rows as given."""
    if start.layout.n > MAX_LISTED:
        count, (field, doubts) = 1, tournament(family, start, rows, effort, stages)
    else:
        count, doubts, orders = effort.contenders, [], openings(start, rows, effort.contenders)
        field = Field.train(
            family, start.flow, orders, start.layout, rows, stages.neural.named("SVI on orders")
        )
    for number in range(max(2, effort.rounds)):
        stage = stages.neural.named(f"SVI on graphs, round {number + 1}")
        field = Field.train(family, field.flow, *contenders(field, count, not number, stages), rows, stage)
        outcome = _conclude(field, exact, stages)
        edges = field.hypotheses.graphs.sum((1, 2))
        sparsest_won = len(edges) > 1 and 0 < outcome.hypotheses.graphs[0].sum() <= edges.min()
        # If the sparsest contender won, a still sparser graph has had no flow. That earns a second round at any effort.
        if not sparsest_won and (outcome.settled or number + 1 >= effort.rounds):
            break
    place = [outcome.layout.labels.index(label) for label in start.layout.labels]
    graph = outcome.hypotheses.graphs[0][place][:, place]
    return replace(outcome, settled=outcome.settled and not any(graph[i, j] | graph[j, i] for i, j in doubts))


def _conclude(field: Field, rows: Rows, stages: Stages) -> Outcome:
    """Score the other graphs on each restart's best latents, and give every graph a mixing and mechanisms."""
    layout, own, targets = field.layout, field.hypotheses, field.weigh_targets()
    scale, shift = convention(field.flow, own, rows, torch.zeros_like(rows.held_out), layout)
    scale, shift = scale.abs(), shift * scale.sign()  # the signs were set before SVI
    best = field.scores.argmax(1)
    restarts = torch.arange(len(best), device=best.device)
    tables, toggled = fit_toggles(
        field.networks.family.kind,
        field.latents_of(own.flow_of[restarts, best]),
        own.graphs[best],
        layout.targets,
        field.temperature,
        stages.networks,
    )
    graphs, evidence, refined = _weigh(field, tables, best)
    order = evidence.worth_keeping(0)[:LISTED]
    leader, refined = graphs[order[0]], refined[:, order]
    settled = (
        evidence.confirms(own.graphs[0])
        if layout.n > MAX_LISTED
        else bool((own.graphs == leader).all((1, 2)).any())
    )
    settled &= torch.equal(pool(targets).argmax(1), layout.choice)

    column = torch.where(refined < 0, best[:, None], refined)
    own = own.rescaled(scale, shift)
    found = Hypotheses(graphs[order], own.heads[restarts[:, None], column], own.flow_of.gather(1, column))
    mechanisms = []
    for r, table in enumerate(tables):
        copies = r * layout.n + table.closest(found.graphs)
        guide = _mechanisms(field.networks, found.flow_of[r], toggled, copies, refined[r] < 0)
        guide.rescale(found.graphs, scale[r, column[r]], shift[r, column[r]])
        mechanisms.append(guide)

    fits = (
        field.log_likelihoods.gather(1, column[:, :1])[:, 0] / field.temperature
        + evidence.by_restart[:, order[0]]
    )
    by_fit = fits.argsort(descending=True)
    return Outcome(
        field.networks.family.kind,
        field.flow,
        layout,
        found.restarts(by_fit),
        tuple(mechanisms[r] for r in by_fit),
        evidence.select(by_fit, order, graphs),
        targets[by_fit],
        settled,
    )


def _weigh(field: Field, tables: list[Toggles], best: Tensor) -> tuple[Tensor, Evidence, Tensor]:
    """Graphs, their evidence, and for each (R, K) the contender whose own fit it takes, or −1 for the toggles'."""
    prior, own = field.layout.graph_prior, field.hypotheses.graphs
    if field.layout.n > MAX_LISTED:
        graphs, evidence = survey(tables, prior, own[0], field.temperature)
        return graphs, evidence, torch.where((graphs == own).all((1, 2)), 0, -1).expand(len(best), -1)
    graphs, log_prior = (torch.as_tensor(x, device=own.device) for x in prior.allowed())
    scores = torch.stack([table.log_evidence(graphs.cpu().mT).sum(-1) for table in tables]).to(own.device)
    scores += field.log_likelihoods.gather(1, best[:, None]) / field.temperature
    refined = torch.full_like(scores, -1, dtype=torch.long)
    places = (graphs == own[:, None]).all((2, 3)).int().argmax(1)
    for k, place in enumerate(places):  # either fit is a lower bound on what the graph can reach
        better = (field.scores[:, k] > scores[:, place]) | (best == k)
        scores[better, place], refined[better, place] = field.scores[better, k], k
    scores = discount_luck(scores, places, best)
    return graphs, Evidence.over(graphs, scores + log_prior, field.temperature), refined


def _mechanisms(
    refined: Networks, own: Tensor, toggled: Networks, copies: Tensor, borrowed: Tensor
) -> PointGuide:
    """K graphs' mechanisms: their ``own`` copies, or if ``borrowed`` the (K, n) ``copies`` of the toggles."""
    latent = torch.arange(copies.shape[1], device=copies.device)
    spare = deepcopy(toggled.guide)
    spare.prune(toggled.graphs)
    weights = {name: refined.guide.weights[name].detach()[own] for name in refined.guide.weights}
    for name in spare.shared:
        weights[name][borrowed] = spare.weights[name].detach()[copies[borrowed], latent]
    # A user's law may have weights that move its targets too.
    intervened = spare.weights["intervened"].detach().transpose(1, 2)[copies[borrowed], latent]
    weights["intervened"][borrowed] = intervened.transpose(1, 2)
    return refined.family.estimate(weights).double()
