"""The saturated model's log-likelihood to second order, and Gauss-Newton steps towards the mode."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from torch.nn.functional import pad

from ..._model.linear import WEIGHT_SCALES
from .gaussian import Block, Expansion, Marginal, Quadratic
from .parameters import Parameters
from .prior import Prior
from .saturated import Saturated

# Budgets and tolerances of the search for the mode. The approximation itself makes up for what is left.
STEPS, HALVINGS = 6, 5
DAMPING = 10.0  # times the prior's precision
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
    _local: list[Expansion] = field(
        default_factory=list
    )  # made when first needed, and kept under another prior

    @classmethod
    def at(cls, model: Saturated, prior: Prior, point: Parameters, final: bool = False) -> Self:
        return cls(model, prior, prior.allowing(point), final)

    @property
    def local(self) -> Expansion:
        if not self._local:
            in_offsets = bool(self.prior.movable.any()) and (self.final or self.prior.offsets > 0)
            self._local.append(self.model.expand(self.point, in_offsets, rough=not self.final))
        return self._local[0]

    @property
    def value(self) -> float:
        return float(self.local.value)

    @cached_property
    def expansion(self) -> Expansion:
        return self.local.moved(*(-x for x in self.prior.deviation(self.point)))

    def marginal(self, prior: Prior) -> Marginal:
        shared, own = prior.scales
        return self.expansion.marginal(shared[: -prior.coefficients], own)

    def mean(self, prior: Prior) -> Parameters:
        return Parameters(*(values[0] for values in vars(self.draw(prior, 0)).values()))

    def draw(self, prior: Prior, draws: int) -> Parameters:
        """Draws of all parameters under the saturated model, or else their mean as one draw."""
        marginal = self.marginal(prior)
        weights = weights_of(marginal.likelihood, prior).given(
            prior.cosines.new_zeros(draws or 1, 0), draws > 0
        )
        return prior.point(*marginal.complete(weights, draws > 0))

    def _damped(self) -> Self:
        """With the cosines held near their present weights, as by Levenberg and Marquardt.

        Some mixes of them act only on rows in the tails, of which a sample holds too few to show their curvature.
        """
        information, scales = self.local.among_shared.clone(), self.prior.cosines
        damping = pad(DAMPING / scales.square().clamp(min=1e-12), (len(scales) + 1, 0)).flatten()
        information.diagonal()[: len(damping)] += damping
        return replace(self, _local=[replace(self.local, among_shared=information)])

    def climbed(self, steps: int = STEPS) -> Self:
        """Gauss-Newton steps towards the mode."""
        fit, enough = self, max(TOLERANCE, ROW_TOLERANCE * len(self.model.codes.values))
        for left in range(steps - 1, -1, -1):
            # Most weights are faint or absent, so each step draws the small ones in. The large keep their size.
            edges = (min(WEIGHT_SCALES) ** 2 + fit.point.weights.square()).sqrt() * (self.prior.edges > 0)
            curves = (min(WEIGHT_SCALES) ** 2 + fit.point.curves.square().mean(1)).sqrt()
            prior = replace(self.prior, edges=edges, curves=curves.minimum(self.prior.curves))
            goal, height = fit._damped().mean(prior), fit.value + prior.log_prob(fit.point)
            step = (to - now for to, now in zip(goal.flat(), fit.point.flat(), strict=True))
            expected = float(fit.local.moved(*step).value) + prior.log_prob(goal) - height
            best, most = fit.point, 0.0
            # A step that overshoots can gain little, though a shorter one would gain much.
            for share in (0.5**k for k in range(HALVINGS)):
                trial = fit.point.towards(goal, share)
                gain = self.model.log_likelihood(trial) + prior.log_prob(trial) - height
                if gain > most:
                    best, most = trial, gain
                elif most:
                    break
                # On a parabola with the expected slope, half of the step then gains less.
                if gain > 2 / 3 * share * expected:
                    break
            fit = self.at(self.model, self.prior, best, final=most < enough or not left)
            if most < enough:
                break
        return fit


def weights_of(likelihood: Quadratic, prior: Prior) -> Block:
    """The posterior of the mechanisms' coefficients under the saturated model."""
    return Block.of(likelihood.slope, likelihood.precision, prior.scales[0][-prior.coefficients :])
