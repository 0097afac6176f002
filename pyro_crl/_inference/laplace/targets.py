"""Other targets than a mode's own, as further hypotheses of its Laplace approximation.

There are too many assignments of targets to weigh them all. So a rough rule proposes the likeliest, and the model is
expanded under each of those at the same shared parameters.
"""

import heapq
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..._model.drift import freedom_of
from ..._model.saturated import error_variances
from ..initialise.matching import marginals
from ..initialise.target_evidence import weigh_targets
from ..layout import Layout
from ..moments import Moments
from ..space import CURVES, weights_of
from .approximation import Approximation
from .expansion import Laplace

# Budgets: the most assignments beside the mode's own, and the proposed probability under which one is not expanded.
OTHERS, LEAST_PROPOSED = 3, 0.002
TERM_ROWS = 24_000  # a budget
MOST_INFLATION = 30.0  # that of a few thousand t₃ values, as a sample's kurtosis is finite


@dataclass(frozen=True)
class WithTargets:
    """An approximation under several assignments of targets, and the (E, T) log-probabilities that proposed those."""

    found: Approximation
    proposal: Tensor

    @classmethod
    def of(cls, found: Approximation, proposal: Tensor, most: int = OTHERS) -> Self:
        laplace = found.laplace
        others = [
            _retargeted(laplace, choice) for choice in _likeliest(proposal, laplace.saturated.layout)[:most]
        ]
        return cls(Approximation.joined([found, *map(_at_its_peak, others)]), proposal)

    def log_probs(self, weights: Tensor) -> Tensor:
        """(E, T), given the posterior probabilities of the hypotheses.

        The assignments that were not expanded keep their proposed probabilities, times the factor by which the model
        has corrected those of the other assignments than the mode's own.
        """
        layout, proposal = self.found.laplace.saturated.layout, self.proposal.exp()
        choices = torch.stack([laplace.saturated.layout.choice for laplace, _ in self.found.hypotheses])
        each, own = one_hot(choices, proposal.shape[1]).to(proposal), (choices == layout.choice).all(1)
        firsts = torch.cat([own[:1], (choices[1:] != choices[:-1]).any(1)])
        leaders = layout.groups == torch.arange(len(layout.groups), device=own.device)
        proposed = (each * proposal).sum(2)[:, leaders].prod(1) * firsts
        unlisted = (proposal - torch.tensordot(proposed, each, 1)).clamp(min=0)
        others = own if own.all() else ~own
        factor = weights[others].sum() / proposed[others].sum().clamp(min=1e-300)
        return (torch.tensordot(weights, each, 1) + factor * unlisted).clamp(min=1e-300).log().log_softmax(1)


def propose(found: Approximation) -> Tensor:
    """(E, T) log-probabilities of the candidates, as if the latents and their usual mechanisms were known.

    Heavy tails make the variance of an environment's moments c / N, and a drift of scale s adds s². So they hold the
    information of N / (c + N s²) normal rows.
    """
    laplace, values = found.laplace, found.best.values
    # This is (kurtosis − 1) / 2, roughly, where that is finite.
    inflation = (1 + 30 / (freedom_of(values["tails"]).min() - 2) ** 2).clamp(max=MOST_INFLATION)
    scatter, drift = laplace.unmixed.scatter, laplace.saturated.model._drift_scales(values)
    scatter = scatter / (inflation + scatter[:, -1:, -1:] * drift.square().mean())
    return weigh_targets(scatter, weights_of(values), laplace.saturated.layout, _in_terms(laplace))


def _likeliest(log_probs: Tensor, layout: Layout) -> list[Tensor]:
    """The most probable assignments but the layout's own, if the groups of environments are independent."""
    beam: list[tuple[float, dict[int, int]]] = [(0.0, {})]
    for group in layout.groups.unique().tolist():
        options = [
            (value, k)
            for k, value in enumerate(log_probs[group].tolist())
            if value > math.log(LEAST_PROPOSED)
        ]
        longer = ((total + value, chosen | {group: k}) for total, chosen in beam for value, k in options)
        beam = heapq.nlargest(OTHERS + 1, longer, key=lambda each: each[0])
    choices = [
        [chosen[group] for group in layout.groups.tolist()]
        for total, chosen in beam
        if total > math.log(LEAST_PROPOSED)
    ]
    return [layout.choice.new_tensor(each) for each in choices if each != layout.choice.tolist()][:OTHERS]


def _at_its_peak(laplace: Laplace) -> Approximation:
    """A large drift can stand in for a target, and an expansion from afar would promise too much of that."""
    found = Approximation.of(laplace)
    return Approximation.of(found.at_best.climbed()) if found.has_widened else found


def _retargeted(laplace: Laplace, choice: Tensor) -> Laplace:
    """A new target starts with the moments of its latent, less the codes' error."""
    saturated, values = laplace.saturated, laplace.values
    laws = marginals(Moments(laplace.unmixed.scatter[None], choice.new_zeros(1)))
    laws["intervened_precision"] = laws["intervened_precision"] * (1 + error_variances(values))
    laws = {
        name: values[name].where(saturated.layout.targets[:, None], value) for name, value in laws.items()
    }
    widths = {name: width for name, width in laplace.widths.items() if name not in laws}
    return Laplace.at(
        replace(saturated, layout=replace(saturated.layout, choice=choice)), values | laws, widths, final=True
    )


def _in_terms(laplace: Laplace) -> Tensor:
    """(E, n): what the further terms add to a row's log-density if a latent is a target, less what they add if not."""
    values, terms, targets = laplace.values, laplace.saturated.terms, laplace.saturated.layout.targets
    gains = torch.zeros_like(values["intervened_mean"][:, 0])

    def gain(residual: Tensor, z: Tensor, targeted: bool) -> Tensor:
        noise, log_slope, _ = terms.to_noise(residual, z, values[CURVES], targets[0] & False | targeted)
        return (log_slope - noise.square() / 2).mean(0)

    for e, z in enumerate(laplace.unmixed.sample(TERM_ROWS) if values[CURVES].any() else ()):
        spread, usual = z.std(0), z - z @ weights_of(values).T
        mean = values["intervened_mean"][e, 0].where(targets[e], z.mean(0))
        slope = values["intervened_precision"][e, 0].sqrt().where(targets[e], 1 / spread)
        changed = gain(slope * (z - mean), z, True) + (slope * spread).log() + 0.5
        gains[e] = changed.clamp(min=0) - gain(usual, z, False) - usual.square().mean(0) / 2
    return gains
