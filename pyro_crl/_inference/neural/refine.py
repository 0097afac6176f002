"""SVI on the Pyro model, where each contender of each restart has a flow of its own."""

from dataclasses import replace
from functools import partial

import pyro.infer
import torch
from torch import Tensor, nn

from ..._model import families
from ..._model.flow import Flow
from ..._model.mechanisms import Kind, MechanismGuide
from ..._model.observation import FlowMixing
from ..._model.program import Guide, Model, log_density
from ..layout import Layout
from ..rows import Rows
from ..training import Stage, robust_loss, train
from ..workers import groups, joined, spread

BATCH = 768  # rows over all environments
LEAST = 48  # rows an environment


def refine(
    flow: Flow,
    heads: Tensor,
    graphs: Tensor,
    family: Kind,
    mechanisms: MechanismGuide,
    rows: Rows,
    layout: Layout,
    restarts: int,
    stage: Stage,
) -> tuple[Tensor, Tensor]:
    """Train copy c of the flow and the mechanisms, in place, under ``graphs[c]``.

    The copies of a restart are neighbours. They see the same minibatches and have the same weight in the guide, so
    that they differ by their graph and not by their luck. Returns the new heads, and the (C, rows) log-density of
    the held-out rows.
    """
    tasks, stage = [], replace(stage, contenders=flow.copies // restarts)
    for group in groups(flow, restarts):
        own = families.family(family, flow.n).guide(len(group), len(layout.targets)).to(heads)
        own.load_state_dict({name: value[group] for name, value in mechanisms.state_dict().items()})
        mixing = FlowMixing(flow.select(group), group - group[0], heads[group])
        tasks.append(partial(_train, mixing, graphs[group], family, own, rows, layout.targets))
    mixings, guides, densities = zip(*spread(tasks, stage, heads.device), strict=True)
    flow.load_state_dict(joined([mixing.flow for mixing in mixings]))
    mechanisms.load_state_dict(joined(guides))
    return torch.cat([mixing.heads.detach() for mixing in mixings]).double(), torch.cat(densities)


def _train(
    mixing: FlowMixing,
    graphs: Tensor,
    family: Kind,
    mechanisms: MechanismGuide,
    rows: Rows,
    targets: Tensor,
    stage: Stage,
) -> tuple[FlowMixing, MechanismGuide, Tensor]:
    training, held_out = rows[~rows.held_out], rows[rows.held_out]
    flow, copies = mixing.flow, mixing.flow_of
    model = Model(flow.n, graphs=graphs.cpu(), targets=targets.cpu(), mechanisms=family, mixing=mixing)
    guide = Guide(model, mechanisms)
    pair = nn.ModuleList([model, guide]).to(rows.values)
    # Each environment has one candidate here, and Pyro is slow to sum even over one.
    only = {"target": copies.new_zeros(len(targets), 1)}
    sites = [pyro.poutine.block(pyro.condition(part, only), hide=["target"]) for part in (model, guide)]
    elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=2)
    total, batch = training.sizes.sum(), rows.batch_size(BATCH, LEAST)

    def loss() -> Tensor:
        mean_over_copies = elbo.differentiable_loss(*sites, training.batch(batch), training.sizes)
        return (len(copies) * mean_over_copies + rows.temperature * flow.penalty().sum()) / total

    @torch.no_grad()
    def densities() -> Tensor:
        parts = held_out.by_environment(held_out.values.T)
        return torch.cat([log_density(model, guide, x.T, e, copies) for e, x in enumerate(parts)], -1)

    train(pair, loss, lambda: robust_loss(densities(), held_out, training.sizes / total), stage)
    return mixing, mechanisms, densities()
