"""The law of one measured value, given its column's signal and dispersion."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

SIGNAL_LIMIT = 30.0  # of a count's log-mean, which keeps its square finite in single precision
LEAST_RATIO = 0.01  # by which one step may lower a mean, where no count at all was observed


@dataclass(frozen=True)
class Derivatives:
    """Of each value's log-density in its signal. All are 0 for a missing value."""

    score: Tensor
    curvature: Tensor  # the second derivative, negated
    information: Tensor  # its expectation


class ColumnLaw(ABC):
    counts: bool
    least_dispersion: float

    @abstractmethod
    def distribution(
        self, signal: Tensor, dispersion: Tensor, centre: Tensor | float = 0.0, scale: Tensor | float = 1.0
    ) -> dist.TorchDistribution:
        """Continuous values were standardised with this centre and scale."""

    @abstractmethod
    def link(self, mean: Tensor) -> Tensor:
        """The signal that gives this mean."""

    @abstractmethod
    def normal_scores(self, score: Tensor, information: Tensor, effect: Tensor | float = 0.0) -> Tensor:
        """Sums of scores over some rows, as standard normal values that are as improbable.

        They are measured from a signal that is lower by ``effect``.
        """

    @abstractmethod
    def step(self, score: Tensor, information: Tensor) -> Tensor:
        """The change in the signal that takes a sum of scores over some rows to 0."""

    @abstractmethod
    def _derivatives(self, x: Tensor, signal: Tensor, dispersion: Tensor) -> Derivatives: ...

    def derivatives(self, x: Tensor, signal: Tensor, dispersion: Tensor) -> Derivatives:
        if not x.sum().isnan():
            return self._derivatives(x, signal, dispersion)
        whole = self._derivatives(x.nan_to_num(), signal, dispersion)
        return Derivatives(*(each * ~x.isnan() for each in vars(whole).values()))

    def log_prob(self, x: Tensor, signal: Tensor, dispersion: Tensor) -> Tensor:
        """Of each value; 0 for a missing one."""
        return self.distribution(signal, dispersion).log_prob(x.nan_to_num()) * ~x.isnan()


class NegativeBinomial(ColumnLaw):
    """A count with mean μ = exp(signal) and variance μ + dispersion · μ²."""

    counts, least_dispersion = True, 1e-3

    def distribution(
        self, signal: Tensor, dispersion: Tensor, centre: Tensor | float = 0.0, scale: Tensor | float = 1.0
    ) -> dist.TorchDistribution:
        logits = signal.clamp(-SIGNAL_LIMIT, SIGNAL_LIMIT) + dispersion.log()
        return dist.NegativeBinomial(1 / dispersion, logits=logits, validate_args=False)

    def link(self, mean: Tensor) -> Tensor:
        return mean.log()

    def normal_scores(self, score: Tensor, information: Tensor, effect: Tensor | float = 0.0) -> Tensor:
        """The deviance residuals of Poisson counts with the same two moments."""
        count, expected = (information + score).clamp(min=0), information * math.e**-effect
        deviance = 2 * (torch.xlogy(count, count / expected.clamp(min=1e-12)) - count + expected)
        return deviance.clamp(min=0).sqrt().copysign(count - expected)

    def step(self, score: Tensor, information: Tensor) -> Tensor:
        """The log of the observed over the expected count. Newton's step overshoots a rise, and creeps in a fall."""
        return (1 + score / information).clamp(min=LEAST_RATIO).log()

    def _derivatives(self, x: Tensor, signal: Tensor, dispersion: Tensor) -> Derivatives:
        mean = signal.clamp(-SIGNAL_LIMIT, SIGNAL_LIMIT).exp_()
        damping = (mean * dispersion).add_(1).reciprocal_()
        score, information = (x - mean).mul_(damping), mean.mul_(damping)
        return Derivatives(score, (score * dispersion).add_(1).mul_(information), information)


class Normal(ColumnLaw):
    """The dispersion is the variance."""

    counts, least_dispersion = False, 1e-4

    def distribution(
        self, signal: Tensor, dispersion: Tensor, centre: Tensor | float = 0.0, scale: Tensor | float = 1.0
    ) -> dist.TorchDistribution:
        return dist.Normal(centre + scale * signal, scale * dispersion.sqrt(), validate_args=False)  # type: ignore[return-value]

    def link(self, mean: Tensor) -> Tensor:
        return mean

    def normal_scores(self, score: Tensor, information: Tensor, effect: Tensor | float = 0.0) -> Tensor:
        return (score + information * effect) / information.clamp(min=1e-12).sqrt()

    def step(self, score: Tensor, information: Tensor) -> Tensor:
        return score / information

    def _derivatives(self, x: Tensor, signal: Tensor, dispersion: Tensor) -> Derivatives:
        information = dispersion.reciprocal().expand_as(signal)
        return Derivatives((x - signal).mul_(information), information, information)


def law_of(counts: bool) -> ColumnLaw:
    return NegativeBinomial() if counts else Normal()
