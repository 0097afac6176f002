"""The saturated model's log-likelihood to second order, and Gauss-Newton steps towards the mode."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.graphs import MAX_FULL
from ..._model.linear import WEIGHT_SCALES
from .gaussian import Block, Expansion, Marginal, Quadratic
from .pairs import PairwiseExpansion, PairwiseMarginal
from .parameters import Parameters
from .prior import Prior
from .saturated import Saturated

# Budgets and tolerances of the search for the mode. The approximation itself makes up for what is left.
STEPS, HALVINGS = 6, 5
CHANCE_GAIN = 0.65  # nats a parameter. From the true values, a fit gains half a nat on average
STEP_TOLERANCE = 0.1  # a change in a weight over which the likelihood is quadratic
DAMPING, HELD = 10.0, 1e9  # of the cosines' weights, in units of their prior precision
TOLERANCE, ROW_TOLERANCE = 2.0, 5e-4  # nats


@dataclass(frozen=True)
class Laplace:
    """The log-likelihood to second order at ``point``, as a function of the deviation from the prior's mean.

    One that is not ``final`` serves only to take a step from.
    """

    model: Saturated
    prior: Prior
    point: Parameters
    final: bool
    _local: list[Expansion | PairwiseExpansion] = field(
        default_factory=list
    )  # made when first needed, and kept under another prior

    @classmethod
    def at(cls, model: Saturated, prior: Prior, point: Parameters, final: bool = False) -> Self:
        return cls(model, prior, prior.allowing(point), final)

    @property
    def local(self) -> Expansion | PairwiseExpansion:
        if not self._local and len(self.point.weights) > MAX_FULL:
            self._local.append(PairwiseExpansion.of(self.model, self.point))
        elif not self._local:
            in_offsets = bool(self.prior.movable.any()) and (self.final or self.prior.offsets > 0)
            self._local.append(self.model.expand(self.point, in_offsets, rough=not self.final))
        return self._local[0]

    @property
    def value(self) -> float:
        return float(self.local.value)

    @cached_property
    def expansion(self) -> Expansion | PairwiseExpansion:
        return self.local.moved(*(-x for x in self.prior.deviation(self.point)))

    def marginal(self, prior: Prior) -> Marginal | PairwiseMarginal:
        shared, own = prior.scales
        return self.expansion.marginal(shared[: -prior.coefficients], own)

    def informed(self, rows: Tensor, columns: Tensor, added: Tensor) -> Self:
        """With more information in these entries among the shared parameters, for cosines or terms."""
        assert isinstance(self.local, Expansion)
        information = self.local.among_shared.index_put((rows, columns), added, accumulate=True)
        return replace(self, _local=[replace(self.local, among_shared=information)])

    def mean(self, prior: Prior) -> Parameters:
        return _first(self.draw(prior, 0))

    def draw(self, prior: Prior, draws: int) -> Parameters:
        """Draws of all parameters under the saturated model, or else their mean as one draw."""
        return _draw(self.marginal(prior), prior, draws)

    def climbed(self, steps: int = STEPS) -> Self:
        """Gauss-Newton steps towards the mode.

        Once the cosines would gain no more than by chance, and the mechanisms have settled, a last step holds them.
        """
        fit, enough = self, max(TOLERANCE, ROW_TOLERANCE * len(self.model.codes.values))
        for _ in range(steps):
            # Most weights are faint or absent, so each step draws the small ones in. The large keep their size.
            edges = (min(WEIGHT_SCALES) ** 2 + fit.point.weights.square()).sqrt() * (self.prior.edges > 0)
            curves = (min(WEIGHT_SCALES) ** 2 + fit.point.curves.square().mean(1)).sqrt()
            prior = replace(self.prior, edges=edges, curves=curves.minimum(self.prior.curves))
            goal, expected, parameters = fit._step(prior, DAMPING)
            change = (goal.flat()[0] - fit.point.flat()[0])[-prior.coefficients :].abs().max()
            if last := bool(expected < CHANCE_GAIN * parameters and change < STEP_TOLERANCE):
                goal, expected, _ = fit._step(prior, HELD)
            point, gain = fit._line_search(prior, goal, expected)
            fit = self.at(self.model, self.prior, point)
            if last or gain < enough:
                break
        return self.at(self.model, self.prior, fit.point, final=True)

    def _line_search(self, prior: Prior, goal: Parameters, expected: float) -> tuple[Parameters, float]:
        """The best point and its gain. A step that overshoots can gain little, though a shorter one would gain much."""
        best, most, height = self.point, 0.0, self.value + prior.log_prob(self.point)
        for share in (0.5**k for k in range(HALVINGS)):
            trial = self.point.towards(goal, share)
            gain = self.model.log_likelihood(trial) + prior.log_prob(trial) - height
            if gain > most:
                best, most = trial, gain
            elif most:
                break
            # On a parabola with the expected slope, half of the step then gains less.
            if gain > 2 / 3 * share * expected:
                break
        return best, most

    def _step(self, prior: Prior, damping: float) -> tuple[Parameters, float, float]:
        """Where it ends, what it is expected to gain, and the effective number of the cosines' weights.

        Those are held near their present values, as by Levenberg and Marquardt. Some mixes of them act only on rows
        in the tails, of which a sample holds too few to show their curvature.
        """
        added = pad(damping / prior.cosines.square().clamp(min=1e-12), (len(prior.cosines) + 1, 0)).flatten()
        places = torch.arange(len(added), device=added.device)
        marginal = (self.informed(places, places, added) if prior.cosines.numel() else self).marginal(prior)
        goal = _first(_draw(marginal, prior, 0))
        there = self.local.moved(*(to - now for to, now in zip(goal.flat(), self.point.flat(), strict=True)))
        expected = float(there.value) + prior.log_prob(goal) - self.value - prior.log_prob(self.point)
        determined = 1 - (1 + damping) / marginal.shared.factor.diagonal()[: len(added)].square()
        return goal, expected, float(determined[added > 0].sum())


def _draw(marginal: Marginal | PairwiseMarginal, prior: Prior, draws: int) -> Parameters:
    weights = weights_of(marginal.likelihood, prior).given(prior.cosines.new_zeros(draws or 1, 0), draws > 0)
    return prior.point(*marginal.complete(weights, draws > 0))


def _first(draws: Parameters) -> Parameters:
    return Parameters(*(values[0] for values in vars(draws).values()))


def weights_of(likelihood: Quadratic, prior: Prior) -> Block:
    """The posterior of the mechanisms' coefficients under the saturated model."""
    return Block.of(likelihood.slope, likelihood.precision, prior.scales[0][-prior.coefficients :])
