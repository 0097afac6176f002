"""The law of one measured value, given its column's signal and dispersion."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.special import erfcx, log_ndtr, ndtr

SIGNAL_LIMIT = 30.0  # of a count's log-mean, which keeps its square finite in single precision
LEAST_RATIO = 0.01  # by which one step may lower a mean, where no count at all was observed
AT_LIMIT = 1e-5  # a tolerance for rounding, in a column's standard deviations
FAR = 30.0  # standard deviations of the noise. A limit beyond them clips nothing
LEAST_EFFICIENCY = (
    1e-4  # a tolerance: the share of its information that a value keeps, however far it is clipped
)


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

    def weights(self, information: Tensor, dispersion: Tensor) -> Tensor:
        """How much each value with this information counts towards its column's dispersion. A missing one has 0."""
        return information.sign()

    def of_columns(self, mask: Tensor) -> Self:
        return self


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


class Censored(Normal):
    """A normal value that is read as a limit if it lies beyond, as in the Tobit model.

    ``limits`` is (2, d): the lower and the upper ones, in the signal's units. They may be infinite.
    """

    def __init__(self, limits: Tensor) -> None:
        self.limits = limits

    def distribution(
        self, signal: Tensor, dispersion: Tensor, centre: Tensor | float = 0.0, scale: Tensor | float = 1.0
    ) -> dist.TorchDistribution:
        low, high = centre + scale * self.limits.to(signal)
        return CensoredNormal(centre + scale * signal, scale * dispersion.sqrt(), low, high, scale * AT_LIMIT)

    def weights(self, information: Tensor, dispersion: Tensor) -> Tensor:
        return information * dispersion

    def of_columns(self, mask: Tensor) -> Self:
        return type(self)(self.limits[:, mask])

    def _derivatives(self, x: Tensor, signal: Tensor, dispersion: Tensor) -> Derivatives:
        scale = dispersion.sqrt()
        score, curvature, efficiency = (x - signal) / scale, torch.ones_like(signal), torch.ones_like(signal)
        for side, limit in zip((-1, 1), self.limits.to(signal), strict=True):
            # The noise beyond a limit at t has the mean λ, and the variance 1 − λ (λ − t).
            t = (side * (limit - signal) / scale).clamp(-FAR, FAR)
            mean = math.sqrt(2 / math.pi) / erfcx(t / math.sqrt(2))
            kept, clipped = (mean * (mean - t)).clamp(0, 1), side * (x - limit) > -AT_LIMIT
            score, curvature = (side * mean).where(clipped, score), kept.where(clipped, curvature)
            efficiency = efficiency - ndtr(-t) * (1 - kept)
        return Derivatives(
            score / scale, curvature / dispersion, efficiency.clamp(min=LEAST_EFFICIENCY) / dispersion
        )


class CensoredNormal(dist.TorchDistribution):
    """A value within ``tolerance`` of a limit counts by the probability of one beyond."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}
    support = dist.constraints.real

    def __init__(
        self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor, tolerance: Tensor | float
    ) -> None:
        self.normal = torch.distributions.Normal(loc, scale, validate_args=False)
        self.low, self.high, self.tolerance = low, high, tolerance
        super().__init__(self.normal.batch_shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        def excess(t: Tensor) -> Tensor:
            """The mean of max(g − t, 0), for a standard normal g."""
            t = t.clamp(max=FAR)
            return (-t.square() / 2).exp() / math.sqrt(2 * math.pi) - t * ndtr(-t)

        loc, scale = self.normal.loc, self.normal.scale
        return loc + scale * (excess((loc - self.low) / scale) - excess((self.high - loc) / scale))

    def log_prob(self, value: Tensor) -> Tensor:
        side = (value > self.high - self.tolerance).to(value) - (value < self.low + self.tolerance).to(value)
        beyond = log_ndtr(side * (self.normal.loc - value) / self.normal.scale)
        return beyond.where(side != 0, self.normal.log_prob(value))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.normal.sample(torch.Size(sample_shape)).clamp(self.low, self.high)


def law_of(counts: bool, limits: Tensor | None = None) -> ColumnLaw:
    """``limits`` are those of :class:`Censored`."""
    return NegativeBinomial() if counts else Normal() if limits is None else Censored(limits)
