"""The law of one measured value, given its column's signal and dispersion."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

SIGNAL_LIMIT = 30.0  # of a count's log-mean, which keeps its square finite in single precision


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
    def normal_scores(self, score: Tensor, information: Tensor) -> Tensor:
        """Sums of scores over some rows, as standard normal values that are as improbable."""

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

    def normal_scores(self, score: Tensor, information: Tensor) -> Tensor:
        """The deviance residuals of Poisson counts with the same two moments."""
        count = (information + score).clamp(min=0)
        deviance = 2 * (torch.xlogy(count, count / information.clamp(min=1e-12)) - count + information)
        return deviance.clamp(min=0).sqrt().copysign(score)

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
        return dist.Normal(centre + scale * signal, scale * dispersion.sqrt(), validate_args=False)

    def link(self, mean: Tensor) -> Tensor:
        return mean

    def normal_scores(self, score: Tensor, information: Tensor) -> Tensor:
        return score / information.clamp(min=1e-12).sqrt()

    def _derivatives(self, x: Tensor, signal: Tensor, dispersion: Tensor) -> Derivatives:
        information = dispersion.reciprocal().expand_as(signal)
        return Derivatives((x - signal).mul_(information), information, information)


def law_of(counts: bool) -> ColumnLaw:
    return NegativeBinomial() if counts else Normal()
