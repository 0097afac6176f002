"""From the outcome of the rounds to the Pyro model and guides that a posterior keeps."""

import torch

from ..._model.noisy import Variational
from ..._model.observation import FlowMixing
from ..._model.program import Guide, Model
from ..._model.reduction import Reduction
from ..graphs.posterior import prior_links
from ..program import Program, behind, likely_targets
from .hypotheses import Outcome


@torch.no_grad()
def assemble(outcome: Outcome, reduction: Reduction | Variational) -> Program:
    found, layout = outcome.hypotheses, outcome.layout
    candidates, target_logits = likely_targets(outcome.targets)
    used, position = found.flow_of[0].unique(return_inverse=True)
    mixing = behind(reduction, FlowMixing(outcome.flow.select(used), position, found.heads[0]))
    graphs, targets = found.graphs.cpu(), layout.candidates[candidates].cpu()
    model = Model(layout.n, graphs=graphs, targets=targets, mechanisms=outcome.family, mixing=mixing)
    model.to("cpu", torch.float64)
    model._log_prior = torch.as_tensor(layout.graph_prior.of_graphs(graphs.numpy()))

    restarts = tuple(Guide(model, mechanisms).to("cpu", torch.float64) for mechanisms in outcome.mechanisms)
    for guide, graph_logits, logits in zip(restarts, outcome.evidence.by_restart, target_logits, strict=True):
        guide.graph_logits, guide.target_logits = graph_logits.cpu(), logits.cpu()
    return Program.of(model, restarts, outcome.evidence.edges.cpu(), prior_links(layout.graph_prior))
