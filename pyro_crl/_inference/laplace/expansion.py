"""The saturated model's posterior to second order, and Gauss-Newton steps towards its mode."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..._model.graphs import MAX_FULL
from ..._model.sites import Sites
from .gaussian import Block, Expansion, Marginal, Quadratic
from .pairs import PairwiseExpansion, PairwiseMarginal
from .prior import Prior
from .saturated import Saturated, Unmixed
from .scores import expand

Flat = tuple[Tensor, Tensor]  # the shared parameters, and a row of each environment's own

# Budgets and tolerances of the search for the mode. The approximation itself makes up for what is left.
STEPS, HALVINGS = 6, 5
CHANCE_GAIN = 0.65  # nats a parameter. From the true values, a fit gains half a nat on average
STEP_TOLERANCE = 0.1  # a change in a weight over which the likelihood is quadratic
DAMPING, HELD = 10.0, 1e9  # of the cosines' weights, in units of their prior precision
TOLERANCE, ROW_TOLERANCE = 2.0, 5e-4  # nats
NARROWING = 0.15  # most coefficients are faint or absent, so each step draws the small ones in by this factor


@dataclass(frozen=True)
class Laplace:
    """The log-likelihood to second order at ``values``. ``widths`` is as in :meth:`Prior.of`.

    One that is not ``final`` serves only to take a step from.
    """

    saturated: Saturated
    values: Sites
    widths: Sites
    final: bool
    # It is made when first needed, and kept under other priors.
    _local: list[Expansion | PairwiseExpansion] = field(default_factory=list)

    @classmethod
    def at(cls, saturated: Saturated, values: Sites, widths: Sites, final: bool = False) -> Self:
        return cls(saturated, saturated.completed(values), widths, final)

    @cached_property
    def prior(self) -> Prior:
        return Prior.of(self.saturated, self.values, self.widths)

    @cached_property
    def flat(self) -> Flat:
        return self.saturated.space.flat(self.values)

    @cached_property
    def unmixed(self) -> Unmixed:
        return self.saturated.unmixed(self.values)

    @property
    def local(self) -> Expansion | PairwiseExpansion:
        if not self._local and self.saturated.layout.n > MAX_FULL:
            self._local.append(PairwiseExpansion.of(self.saturated, self.values))
        elif not self._local:
            offsets = (
                self.saturated.movable
                if self.final
                else self.prior.scales[1][:, self.saturated.space.own["offsets"]]
            )
            self._local.append(expand(self.saturated, self.values, bool(offsets.any()), rough=not self.final))
        return self._local[0]

    def values_at(self, flat: Flat) -> Sites:
        return self.values | self.saturated.space.values(*flat)

    def marginal(self, prior: Prior) -> Marginal | PairwiseMarginal:
        """All but the coefficients integrated out."""
        (shared, own), centred = prior.scales, self.local.moved(*_between(self.flat, prior.means))
        return centred.marginal(shared[: -self.saturated.space.coefficients], own)

    def informed(self, rows: Tensor, columns: Tensor, added: Tensor) -> Self:
        """With more information in these entries among the shared parameters, for cosines or terms."""
        assert isinstance(self.local, Expansion)
        information = self.local.among_shared.index_put((rows, columns), added, accumulate=True)
        return replace(self, _local=[replace(self.local, among_shared=information)])

    def draw(self, prior: Prior, marginal: Marginal | PairwiseMarginal, draws: int) -> Flat:
        """Draws of all parameters under the saturated model, or else their mean as one draw."""
        none = prior.means[0].new_zeros(draws or 1, 0)
        shared, own = marginal.complete(
            coefficients_of(marginal.likelihood, prior).given(none, draws > 0), draws > 0
        )
        return shared + prior.means[0], own + prior.means[1]

    def mean(self, prior: Prior) -> Sites:
        shared, own = self.draw(prior, self.marginal(prior), 0)
        return prior.values | self.saturated.space.values(shared[0], own[0])

    def climbed(self, steps: int = STEPS) -> Self:
        """Gauss-Newton steps towards the mode.

        Once the cosines would gain no more than by chance, and the mechanisms have settled, a last step holds them.
        """
        saturated, each = self.saturated, zip(self.flat, self.prior.means, self.prior.scales, strict=True)
        shared, own = (x.where(scale > 0, mean) for x, mean, scale in each)
        values, enough = (
            self.values_at((shared, own)),
            max(TOLERANCE, ROW_TOLERANCE * len(saturated.codes.values)),
        )
        # The information of many latents is known in closed form only without drift.
        widths = self.widths | ({"drift": 0 * values["drift"]} if saturated.layout.n > MAX_FULL else {})
        for _ in range(steps):
            fit, prior = (
                type(self)(saturated, values, widths, False),
                Prior.of(saturated, values, widths, NARROWING),
            )
            goal, expected, parameters = fit._step(prior, DAMPING)
            change = (goal[0] - fit.flat[0])[-saturated.space.coefficients :].abs().max()
            if last := bool(expected < CHANCE_GAIN * parameters and change < STEP_TOLERANCE):
                goal, expected, _ = fit._step(prior, HELD)
            values, gain = fit._line_search(prior, goal, expected)
            if last or gain < enough:
                break
        return type(self)(saturated, values, self.widths, True)

    def _line_search(self, prior: Prior, goal: Flat, expected: float) -> tuple[Sites, float]:
        """The best values and their gain. A step that overshoots can gain little, where a shorter one gains much."""
        best, most, height = self.values, 0.0, float(self.local.value) + prior.log_prob(self.flat)
        for share in (0.5**k for k in range(HALVINGS)):
            trial = self.flat[0].lerp(goal[0], share), self.flat[1].lerp(goal[1], share)
            gain = (
                self.saturated.log_likelihood(values := self.values_at(trial))
                + prior.log_prob(trial)
                - height
            )
            if gain > most:
                best, most = values, gain
            elif most:
                break
            # On a parabola with the expected slope, half of the step then gains less.
            if gain > 2 / 3 * share * expected:
                break
        return best, most

    def _step(self, prior: Prior, damping: float) -> tuple[Flat, float, float]:
        """Where it ends, what it is expected to gain, and the effective number of the cosines' weights.

        Those are held near their present values, as by Levenberg and Marquardt. Some mixes of them act only on rows
        in the tails, of which a sample holds too few to show their curvature.
        """
        scales = prior.scales[0]
        cosines = torch.arange(len(scales), device=scales.device)[self.saturated.space.shared["residual"]]
        added = damping / scales[cosines].square().clamp(min=1e-12)
        marginal = (self.informed(cosines, cosines, added) if len(cosines) else self).marginal(prior)
        shared, own = (each[0] for each in self.draw(prior, marginal, 0))
        rise = self.local.moved(*_between(self.flat, (shared, own))).value - self.local.value
        determined = 1 - (1 + damping) / marginal.shared.factor.diagonal()[cosines].square()
        expected = float(rise) + prior.log_prob((shared, own)) - prior.log_prob(self.flat)
        return (shared, own), expected, float(determined.sum())


def _between(start: Flat, end: Flat) -> Flat:
    return end[0] - start[0], end[1] - start[1]


def coefficients_of(likelihood: Quadratic, prior: Prior) -> Block:
    """The posterior of the coefficients under the saturated model."""
    return Block.of(likelihood.slope, likelihood.precision, prior.scales[0][-likelihood.slope.shape[-1] :])
