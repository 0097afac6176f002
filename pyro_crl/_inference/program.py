"""The fitted Pyro model and guides that a posterior keeps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._model.censored import CensoredVariational
from .._model.guide import Guide
from .._model.noisy import Noisy, Variational
from .._model.observation import Observation, Reduced
from .._model.own_noise import Noise, OwnVariational
from .._model.program import Model
from .._model.reduction import Reduction
from .._model.screen import Readout, Screen
from .._model.sites import Sites

# A tolerance: the probability, relative to the largest, under which a graph or a target is not kept.
NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class MechanismDraws:
    """(chains, draws, ...) values of the mechanisms, from the approximation that weighed the graphs."""

    edges: Tensor  # (..., n, n) booleans
    weights: Tensor  # (..., n, n), where [i, j] is that of i → j
    curvature: (
        Tensor  # (..., n, n): the size of each edge's further terms, in units of its child's noise term
    )
    intercept: Tensor  # (..., n)
    noise_scale: Tensor  # (..., n)
    intervened_mean: Tensor  # (..., targets), for each of the environments' most probable targets in turn
    intervened_scale: Tensor  # likewise
    sites: Sites  # the other shared sites that are small, such as the tails and those that a subclass adds

    @classmethod
    def combined(
        cls, parts: list["MechanismDraws"], combine: Callable[[list[Tensor]], Tensor]
    ) -> "MechanismDraws":
        """Apply a function to each variable's values in all parts."""
        *named, sites = zip(*(vars(part).values() for part in parts), strict=True)
        further = {name: combine([each[name] for each in sites]) for name in sites[0]}
        return cls(
            **dict(zip(cls.__annotations__, map(combine, map(list, named)), strict=False)), sites=further
        )

    @property
    def named(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if name != "sites"}


@dataclass(frozen=True)
class Program:
    """A fitted program, on the CPU in float64. Graphs and candidate targets are sorted, the most probable first.

    The model has the mixing of the first chain, which fits best. The guides' logits are log-probabilities.

    Attributes:
        guide: that chain's mechanisms, under the weights of all.
        chains: each chain's own guide.
        edges: (chains, n, n), each chain's edge marginals, over the graphs listed and those not.
        prior_links: (n, n), the prior probability of an edge either way.
        draws: None in a file of format 1.
    """

    model: Model
    guide: Guide
    chains: tuple[Guide, ...]
    edges: Tensor
    prior_links: Tensor
    draws: MechanismDraws | None

    @classmethod
    def of(
        cls,
        model: Model,
        chains: tuple[Guide, ...],
        edges: Tensor,
        prior_links: Tensor,
        draws: MechanismDraws | None = None,
    ) -> "Program":
        guide = Guide(model, chains[0]._mechanisms)
        guide.graph_logits = pool(torch.stack([chain.graph_logits for chain in chains]))
        guide.target_logits = pool(torch.stack([chain.target_logits for chain in chains]))
        return cls(model, guide, chains, edges, prior_links, draws)

    def is_finite(self) -> bool:
        parts = [
            *(part.state_dict() for part in (self.model, *self.chains)),
            self.draws.named | self.draws.sites if self.draws else {},
            self.model._fitted.all(),
        ]
        fitted = (value for part in parts for name, value in part.items() if not name.endswith("limits"))
        return all(value.isfinite().all() for value in fitted)


def variational(
    n_environments: int, d: int, n: int, law: Noise | None, limits: Tensor | None, effects: Tensor | None
) -> Variational:
    """Unfitted noisy instruments: with a user's law, or else the library's, which clips at any (2, d) limits.

    Those hold for the readings before the covariates' (c, d) ``effects`` are taken away.
    """
    if law is not None:
        return OwnVariational(n_environments, d, n, law)
    if limits is not None and limits.isfinite().any():
        return CensoredVariational(n_environments, d, n, limits, effects)
    return Variational(n_environments, d, n)


def behind(reduction: Reduction | Variational | Readout, mixing: Observation) -> Reduced | Noisy | Screen:
    if isinstance(reduction, Readout):
        return Screen(reduction, mixing)
    return Reduced(reduction, mixing) if isinstance(reduction, Reduction) else Noisy(reduction, mixing)


def pool(log_probs: Tensor) -> Tensor:
    """The mean of some chains' probabilities."""
    return log_probs.logsumexp(0) - math.log(len(log_probs))


def likely_targets(log_probs: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From (R, E, T) values: each environment's likely candidates, and their log-probabilities.

    The model needs equally many for each, so an environment with fewer repeats its first and splits its mass.
    The most probable comes first, unless the (E,) candidates that were fitted are given as ``first``.
    """
    pooled = pool(log_probs) if first is None else pool(log_probs).scatter(1, first[:, None], 1.0)
    pooled, candidates = pooled.sort(descending=True, stable=True)
    likely = pooled.exp() > NEGLIGIBLE
    candidates = torch.where(likely, candidates, candidates[:, :1])[:, : int(likely.sum(1).max())]
    repeats = (candidates[:, None] == candidates[..., None]).sum(-1)
    return candidates, (
        log_probs.gather(2, candidates.expand(len(log_probs), -1, -1)) - repeats.log()
    ).log_softmax(-1)
