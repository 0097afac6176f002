"""From the outcome of the rounds to the Pyro model and guides that a posterior keeps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._model.noisy import Noisy, Variational
from .._model.observation import FlowMixing, Reduced
from .._model.program import Guide, Model
from .._model.reduction import Reduction
from .evidence import NEGLIGIBLE, pool
from .hypotheses import Outcome
from .training import Diverged


@dataclass(frozen=True)
class Program:
    """A fitted program, on the CPU in float64. Graphs and candidate targets are sorted, the most probable first.

    The model has the mixing of the first restart, which fits best. The guides' logits are log-probabilities.

    Attributes:
        guide: that restart's mechanisms, under the weights of all.
        restarts: each restart's own guide.
        edges: (R, n, n), each restart's edge marginals, over the graphs listed and those not.
    """

    model: Model
    guide: Guide
    restarts: tuple[Guide, ...]
    edges: Tensor

    @classmethod
    def of(cls, model: Model, restarts: tuple[Guide, ...], edges: Tensor) -> "Program":
        guide = Guide(model, restarts[0]._mechanisms)
        guide.graph_logits = pool(torch.stack([restart.graph_logits for restart in restarts]))
        guide.target_logits = pool(torch.stack([restart.target_logits for restart in restarts]))
        return cls(model, guide, restarts, edges)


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
    if not all(value.isfinite().all() for part in (model, *restarts) for value in part.state_dict().values()):
        raise Diverged("a fitted parameter was not finite")
    return Program.of(model, restarts, outcome.evidence.edges.cpu())


def behind(reduction: Reduction | Variational, mixing: FlowMixing) -> Reduced | Noisy:
    return Reduced(reduction, mixing) if isinstance(reduction, Reduction) else Noisy(reduction, mixing)


def likely_targets(log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """From (R, E, T) values: each environment's likely candidates, and their log-probabilities.

    The model needs equally many for each, so an environment with fewer repeats its first and splits its mass.
    """
    pooled, candidates = pool(log_probs).sort(descending=True, stable=True)
    likely = pooled.exp() > NEGLIGIBLE
    candidates = torch.where(likely, candidates, candidates[:, :1])[:, : int(likely.sum(1).max())]
    repeats = (candidates[:, None] == candidates[..., None]).sum(-1)
    return candidates, (
        log_probs.gather(2, candidates.expand(len(log_probs), -1, -1)) - repeats.log()
    ).log_softmax(-1)
