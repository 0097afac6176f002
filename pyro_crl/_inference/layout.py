"""Which environment intervenes on which latent: what is allowed, and what the fit now takes to be so."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import one_hot

from .._environments.knowledge import Knowledge
from .._model.graphs import MAX_FULL
from .._model.priors import GraphPrior, subsets
from .._model.program import Model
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
        model: the class of the Pyro model, whose priors these are.
    """

    observational: int | None
    candidates: Tensor
    log_prior: Tensor
    groups: Tensor
    choice: Tensor
    graph_prior: GraphPrior
    labels: tuple[int, ...]
    doubtful: Tensor
    model: type[Model]

    @classmethod
    def of(
        cls,
        knowledge: Knowledge,
        n: int,
        observational: int | None,
        device: torch.device,
        model: type[Model] = Model,
    ) -> Self:
        """An environment whose target is unknown starts with the first candidate that it may have."""
        candidates = subsets(n, knowledge.max_targets)
        each = np.broadcast_to(candidates, (len(knowledge.groups), *candidates.shape))
        log_prior = model(n, graphs=np.zeros((1, n, n)), targets=each, mixing="identity")._target_prior()
        log_prior = log_prior.to(device, torch.float64).clone()
        masks, groups = torch.tensor(candidates, device=device), torch.tensor(knowledge.groups, device=device)
        paired = groups.bincount()[groups] > 1
        log_prior[paired[:, None] & (masks.sum(1) != 1)] = -torch.inf
        for e, latent in knowledge.targets.items():
            log_prior[e] = -torch.inf
            log_prior[e, 0 if latent is None else 1 + latent] = 0
        prior = GraphPrior.of(n, knowledge.edge_prior, model.edge_prior)
        return cls(
            observational,
            masks,
            log_prior.log_softmax(1),
            groups,
            log_prior.argmax(1),
            prior,
            tuple(range(n)),
            groups < 0,
            model,
        )

    @property
    def n(self) -> int:
        return self.candidates.shape[1]

    @property
    def targets(self) -> Tensor:
        """(E, n) booleans."""
        return self.candidates[self.choice]

    @property
    def log_prob(self) -> float:
        """The prior log-probability of the chosen targets."""
        own = self.log_prior.gather(1, self.choice[:, None])[:, 0]
        return float((own / self.groups.bincount()[self.groups]).sum())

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

    def aligned(self, other: Self) -> tuple[Self, Tensor]:
        """These targets in another layout, whose latents they overlap as far as they can; and their former places."""
        labels, n = np.array([self.labels, other.labels]), self.n
        overlap = (other.targets.T.double() @ self.targets.double()).cpu().numpy() + np.eye(n) / (2 * n)
        # A latent that a known target names must meet its namesake.
        named = np.isin(
            labels[1],
            labels[1, ((other.log_prior == 0).double() @ other.candidates.double()).any(0).cpu().numpy()],
        )
        overlap += len(self.choice) * (named[:, None] & (labels[1, :, None] == labels[0]))
        order = torch.as_tensor(linear_sum_assignment(overlap, maximize=True)[1], device=self.choice.device)
        choice = (self.targets[:, None, order] == other.candidates).all(-1).int().argmax(1)
        return replace(other, choice=choice), order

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
