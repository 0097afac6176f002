"""Which environment intervenes on which latent: what is allowed, and what the fit now takes to be so."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._environments.knowledge import Knowledge
from .._model.graphs import MAX_FULL
from .._model.priors import GraphPrior, subsets, target_log_prior
from .moments import Moments


@dataclass(frozen=True)
class Layout:
    """The hypotheses on n latents, and one choice of targets among them.

    Renaming the latents in graph and targets alike gives the same model. Holding the targets at one choice
    while the graph varies leaves one hypothesis of each such class.

    Attributes:
        candidates: (T, n) booleans, the sets of latents that an environment might intervene on.
        log_prior: (E, T), −∞ where the user rules a candidate out.
        groups: (E,), the first environment that is known to share each one's target.
        choice: (E,), each environment's candidate.
        labels: each latent's place among the user's names; beyond them if it has none.
        doubtful: (E,) booleans, the environments that are too weak or unsure to name a latent if another can.
    """

    observational: int | None
    candidates: Tensor
    log_prior: Tensor
    groups: Tensor
    choice: Tensor
    graph_prior: GraphPrior
    labels: tuple[int, ...]
    doubtful: Tensor

    @classmethod
    def of(cls, knowledge: Knowledge, n: int, observational: int | None, device: torch.device) -> Self:
        """An environment whose target is unknown starts with the first candidate that it may have."""
        candidates = subsets(n, knowledge.max_targets)
        log_prior = torch.tensor(target_log_prior(candidates), device=device).repeat(len(knowledge.groups), 1)
        masks, groups = torch.tensor(candidates, device=device), torch.tensor(knowledge.groups, device=device)
        paired = groups.bincount()[groups] > 1
        log_prior[paired[:, None] & (masks.sum(1) != 1)] = -torch.inf
        for e, latent in knowledge.targets.items():
            log_prior[e] = -torch.inf
            log_prior[e, 0 if latent is None else 1 + latent] = 0
        prior = GraphPrior.of(n, knowledge.edge_prior)
        return cls(
            observational,
            masks,
            log_prior.log_softmax(1),
            groups,
            log_prior.argmax(1),
            prior,
            tuple(range(n)),
            groups < 0,
        )

    @property
    def n(self) -> int:
        return self.candidates.shape[1]

    @property
    def targets(self) -> Tensor:
        """(E, n) booleans."""
        return self.candidates[self.choice]

    @property
    def certain(self) -> Tensor:
        """(E, T) log-probabilities that leave no candidates but the chosen ones."""
        return one_hot(self.choice, len(self.candidates)).to(self.log_prior).log()

    @property
    def allowed(self) -> Tensor:
        """The (n, n) graph of all edges that are not forbidden."""
        return torch.as_tensor(~self.graph_prior.forbidden, device=self.choice.device)

    @property
    def movable(self) -> Tensor:
        """The environments that may have offsets: all but the one that those are measured from."""
        places = torch.arange(len(self.choice), device=self.choice.device)
        return (places != (self.observational or 0)) & (self.n <= MAX_FULL)

    @property
    def anchors(self) -> Tensor:
        """For each latent, the first environment that targets it alone; or else with another; or else −1."""
        targets = self.targets
        first = (targets * (6 - 2 * targets.sum(1) - self.doubtful.long())[:, None]).argmax(0)
        return torch.where(targets.any(0), first, -1)

    def choosing(self, choice: Tensor) -> tuple[Self, Tensor]:
        """The layout with these targets, its latents in the order of their anchors; and their former places."""
        chosen = replace(self, choice=choice)
        anchors, count = chosen.anchors, len(choice)
        late = (anchors < 0) * 2 + (chosen.targets[anchors].sum(1) > 1)
        order = (anchors + late * (count + 1)).argsort(stable=True)
        return replace(
            chosen,
            candidates=self.candidates[:, order],
            graph_prior=self.graph_prior.renamed(order.cpu().numpy()),
            labels=tuple(self.labels[i] for i in order.tolist()),
        ), order

    def of_some(self, places: Tensor) -> Self:
        """Of the environments at these rising places, among which is the observational one."""
        return replace(
            self,
            observational=None if self.observational is None else int((places < self.observational).sum()),
            log_prior=self.log_prior[places],
            groups=(self.groups[places, None] == self.groups[places]).int().argmax(1),
            choice=self.choice[places],
            doubtful=self.doubtful[places],
        )

    def weigh(self, evidence: Tensor) -> Tensor:
        """Add the prior to each environment's (..., E, T) log-evidence, summed over those that share its target."""
        return (
            torch.zeros_like(evidence).index_add(-2, self.groups, evidence)[..., self.groups, :]
            + self.log_prior
        )

    def reference(self, moments: Moments) -> tuple[Tensor, Tensor]:
        """The (C, n, 1) mean and (C, n, n) covariance of the observational rows, or else of all."""
        scatter = (
            moments.scatter.sum(1) if self.observational is None else moments.scatter[:, self.observational]
        )
        return Moments(scatter, moments.log_det).gaussians()
