"""Settling the order of more than five latents, one disputed pair at a time."""

import numpy as np
import torch

from ..._model.mechanisms import Kind
from ..effort import Effort, Stages
from ..rows import Rows
from .field import HOPELESS, Field
from .hypotheses import Hypotheses
from .openings import openings, ordering_of
from .ordering import dependence
from .start import Start


def tournament(
    family: Kind, start: Start, rows: Rows, effort: Effort, stages: Stages
) -> tuple[Field, list[tuple[int, int]]]:
    """The fit under the winning order, and the pairs whose direction stays in doubt."""
    flow, leader, layout = start.flow, openings(start, rows, 1), start.layout
    ordering, close = ordering_of(start, leader.heads[:, 0], rows), []
    for number in range(effort.rounds + 2):
        disputes = ordering.disputes()[: effort.contenders // 2 * (number <= effort.rounds)]
        orders = np.stack([ordering.graph, *(ordering.given(pair).graph for pair in disputes)])
        graphs = torch.as_tensor(orders & ~layout.graph_prior.forbidden, device=leader.heads.device)
        copies = leader[leader.flow_of.new_zeros(len(graphs))]
        stage = stages.bout if disputes else stages.neural
        entrants = Hypotheses(graphs, copies.heads, copies.flow_of)
        field = Field.train(
            family, flow, entrants, layout, rows, stage.named(f"SVI on orders, round {number + 1}")
        )
        if not disputes:
            break
        fits = field.log_likelihoods / field.temperature
        for (i, j), gains in zip(disputes, (fits[:, 1:] - fits[:, :1]).T, strict=True):
            ordering = ordering.given((i, j) if gains.mean() > 0 else (j, i))
            close += [(i, j)] if (gains * gains.mean().sign()).min() < HOPELESS else []
        flow, leader = field.flow, field.hypotheses[fits.mean(0).argmax()[None]]
        ordering = ordering.updated(dependence(field.latents_of(leader.flow_of[:, 0]), layout))
    return field, close + ordering.disputes()
