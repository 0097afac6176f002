"""The likelihood of a screen's mean shifts, given which experiments share a latent.

Whatever the graph, all interventions on one latent move the mean signal along one line, that of its total effects:

    shift of e = baseline + strength of e · direction of its latent + error

The error is that of a mean, plus a drift of each experiment, plus a departure from the line that grows with the
shift. Their scales have priors, and the directions are integrated out. A mean is normal whatever the law of a row, so
a skewed latent fakes no target here.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..graphs.gibbs import pick

# The prior on the design effect, by which the variance of a mean grows if rows are related, as clones of a cell are.
INFLATIONS = {1.0: 0.5, 1.07: 0.1, 1.15: 0.1, 1.3: 0.08, 1.6: 0.07, 2.1: 0.06, 3.0: 0.05, 4.5: 0.04}
# That on the variance of an experiment's drift in one coordinate, as a share of a row's.
DRIFTS = {0.0: 0.5, 1 / 8000: 0.15, 1 / 3000: 0.15, 1 / 1200: 0.1, 1 / 500: 0.05, 1 / 200: 0.05}
# That on each experiment's own multiple of those two along the factors, as one large clone can take over an experiment.
MULTIPLES = {0.5: 0.65, 1.5: 0.27, 5.0: 0.08}
# That on the length of its departure from its line, as a share of its shift's.
DEPARTURES = {0.04: 0.4, 0.08: 0.25, 0.14: 0.2, 0.22: 0.15}
CRITICAL_Z = 5.0  # standard deviations of a squared length, within which a shift has no length to depart by
SCALES = {"inflations": INFLATIONS, "drifts": DRIFTS, "departures": DEPARTURES}
LOG_OCCAM_FACTOR = math.log(0.15)  # the share of the prior on a direction's length that suits the rows
# The prior's least length of a direction, in standard deviations of a row, with the design effect.
SHORTEST = 0.3


def log_evidence(squares: Tensor, weights: Tensor, dimensions: Tensor, shortest: float) -> Tensor:
    """A line's log Bayes factors, from each group's |Σ a y / v|² and Σ a² / v over its strengths and variances.

    The groups are the first dimension. The direction lies in the first, in the second or in both, which are the first
    dimension of the result. There it is normal, with the most likely scale that is not too small to matter.
    """
    size = dimensions.view(2, *[1] * (squares.dim() - 1)).clamp(min=1)
    ratio = squares / (weights * size).clamp(min=1e-20)
    best = ratio.maximum(1 + weights * shortest**2 / size)
    first, second = size / 2 * (ratio - ratio / best - best.log()) + LOG_OCCAM_FACTOR
    return torch.stack([first, second, first + second]) - math.log(3)


@dataclass(frozen=True)
class State:
    """The (E, ·) shifts of each group, less a draw of the baseline, and each group's scales."""

    shifts: list[Tensor]
    dimensions: Tensor
    rows: Tensor
    multiples: Tensor
    inflations: Tensor
    drifts: Tensor
    departures: Tensor

    def but(self, **scales: Any) -> "State":
        other = replace(self, **scales)
        vars(other)["squares"] = self.squares
        return other

    @cached_property
    def squares(self) -> Tensor:
        """(2, E)."""
        return torch.stack([y.square().sum(1) for y in self.shifts]).double()

    @property
    def shortest(self) -> float:
        return SHORTEST * float(self.inflations[0]) ** 0.5

    @property
    def lengths(self) -> Tensor:
        """(E,): each shift's squared length, beyond what its error could give."""
        chance = self.dimensions + CRITICAL_Z * (2 * self.dimensions).sqrt()
        return (self.squares - chance[:, None] * self.but(multiples=self.rows**0).errors).clamp(min=0).sum(0)

    @property
    def errors(self) -> Tensor:
        """(2, E): the variance of a coordinate without a target."""
        multiples = torch.stack([self.multiples, torch.ones_like(self.multiples)])
        return 1 / self.rows + multiples * ((self.inflations[:, None] - 1) / self.rows + self.drifts[:, None])

    @cached_property
    def variances(self) -> Tensor:
        """(2, 2, E): of a coordinate's error, without a target and with one, in each group."""
        shares = self.departures.square() / self.dimensions.clamp(min=1)
        return torch.stack([self.errors, self.errors + shares[:, None] * self.lengths])

    @property
    def log_likelihoods(self) -> Tensor:
        """(2, E): without a target, and with one before its line's evidence is added."""
        return -(self.squares / self.variances + self.dimensions[:, None] * self.variances.log()).sum(1) / 2

    def totals(self, members: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each group's Σ a y / v and Σ a² / v, for (lines, E) strengths that are 0 outside their line."""
        weighted = members / self.variances[1, :, None]
        totals = [(w.float() @ y).double() for w, y in zip(weighted, self.shifts, strict=True)]
        return totals, (weighted * members).sum(2)

    def evidence(self, members: Tensor) -> Tensor:
        """(3, lines)."""
        totals, weights = self.totals(members)
        return log_evidence(
            torch.stack([t.square().sum(1) for t in totals]), weights, self.dimensions, self.shortest
        )

    def shrinkage(self, members: Tensor) -> Tensor:
        """(2, lines): what takes each total to the posterior mean of its direction."""
        (totals, weights), shares = self.totals(members), self.evidence(members).softmax(0)
        factors = 1 / weights - self.dimensions[:, None] / torch.stack([t.square().sum(1) for t in totals])
        return ((shares[:2] + shares[2]) * factors.clamp(min=0)).nan_to_num(0, 0, 0)

    def directions(self, members: Tensor) -> list[Tensor]:
        """For each group, the (lines, ·) posterior means."""
        pairs = zip(self.totals(members)[0], self.shrinkage(members), strict=True)
        return [(totals * shrinkage[:, None]).float() for totals, shrinkage in pairs]

    def redrawn(self, members: Tensor) -> "State":
        """With new draws of the scales, and then of the baseline."""
        state, targeted = self, members.any(0).long()[None]
        for (name, prior), group in product(SCALES.items(), range(2)):
            options, joints = [], []
            for value, probability in prior.items():
                values = getattr(state, name).index_fill(0, torch.tensor(group), value)
                options.append(option := state.but(**{name: values}))
                joint = (
                    option.log_likelihoods.gather(0, targeted).sum()
                    + option.evidence(members).logsumexp(0).sum()
                )
                joints.append(joint + math.log(probability))
            state = options[int(pick(torch.stack(joints)))]

        precisions = 1 / state.variances.gather(0, targeted.expand(1, 2, -1))[0]
        weighted, shifts = members * precisions[:, None], []
        weights = precisions - ((weighted.sum(2) * state.shrinkage(members))[:, None] @ weighted)[:, 0]
        for y, own, size in zip(self.shifts, weights, self.dimensions, strict=True):
            spread = (size / max(y.shape[1], 1) / own.sum()).sqrt()
            shifts.append(y - (own / own.sum()).float() @ y - float(spread) * torch.randn(y.shape[1]))
        return replace(state, shifts=shifts)
