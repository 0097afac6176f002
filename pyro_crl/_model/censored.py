"""Instruments that clip: a value beyond a column's limit is read as that limit, as in the Tobit model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr

from .instruments import Readings
from .noisy import Variational

ROUNDING = (
    1e-12  # a tolerance: the relative error of a limit from which the covariates' effects were taken away
)


class CensoredReadings(Readings):
    """``limits`` is (2, ..., d): the lower and the upper ones, in the signal's units. They may be infinite."""

    def __init__(self, usual: Readings, limits: Tensor) -> None:
        super().__init__(usual.signal, usual.scale, usual.tails, usual.shared, usual.clamps)
        self.limits = limits

    def log_prob(self, value: Tensor) -> Tensor:
        """The density of a row's values within the limits, times the probability of each clipped one given those.

        That is exact but for the noise that clipped values share with each other alone.
        """
        free = self.clamps.isnan() & ~value.isnan()
        value, (low, high) = value.nan_to_num(), self.limits
        side = ((value >= high).to(value) - (value <= low).to(value)) * free
        log_density, root, factors = self.given(value, free & (side == 0))
        loadings = root @ self.shared.T
        mean, variance = (loadings * factors[..., None]).sum(-2), 1 + loadings.square().sum(-2)
        beyond = log_ndtr(side * (mean - self._normal(value)) * variance.rsqrt())
        return log_density + (beyond * side.abs()).sum(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.where(self.clamps.isnan(), super().sample(sample_shape).clamp(*self.limits), self.clamps)

    def residuals(self, value: Tensor) -> Tensor:
        """The noise that each value is expected to have had. Its mean is 0."""
        (low, high), (below, above) = self.limits, (self._tail(side)[0] for side in (-1, 1))
        return torch.where(value <= low, -below, torch.where(value >= high, above, value - self.signal))

    def efficiency(self) -> Tensor:
        """The slope of that mean in the true signal. For normal noise it is the share of the information kept."""
        return 1 - self._tail(-1)[1] - self._tail(1)[1]

    def _normal(self, value: Tensor) -> Tensor:
        """The g that gives this value."""
        return ((value - self.signal) * self.tails / self.scale).asinh() / self.tails

    def _tail(self, side: int) -> tuple[Tensor, Tensor]:
        """The mean of side · noise beyond one limit, and the efficiency that is lost there."""
        limit, spread = self.limits[int(side > 0)], (1 + self.shared.square().sum(1)).sqrt()
        t, k = side * self._normal(limit) / spread, self.tails * spread
        # For a standard normal u, E[exp(k u) | u > t] = exp(k² / 2) Φ(k − t) / Φ(−t).
        up, down = ((k.square() / 2 + log_ndtr(sign * k - t) - log_ndtr(-t)).exp() for sign in (1, -1))
        mean = self.scale * (up - down) / (2 * self.tails)
        density = (-t.square() / 2).exp() / (math.sqrt(2 * math.pi) * self.scale * spread * (k * t).cosh())
        lost = ndtr(-t) - density * (mean - side * (limit - self.signal))
        return mean, lost.where(limit.isfinite(), 0)


class CensoredVariational(Variational):
    """The (2, d) ``limits`` are in the user's units.

    Values are less their covariates' (c, d) ``effects``, so their limits are too. A row is therefore followed by its
    covariates. Without them it is taken to have the average ones.
    """

    even = False
    limits: Tensor
    effects: Tensor | None

    def __init__(self, n_environments: int, d: int, n: int, limits: Tensor, effects: Tensor | None) -> None:
        super().__init__(n_environments, d, n)
        self.register_buffer("limits", limits.clone())
        self.register_buffer("effects", effects.clone() if effects is not None and len(effects) else None)

    def prepared(self, x: Tensor, covariates: Tensor) -> Tensor:
        return x if self.effects is None else torch.cat([x, covariates], -1)

    def like(self, readings: Readings, x: Tensor) -> CensoredReadings:
        return CensoredReadings(readings, self._limits_of(x))

    def readings_of(self, signal: Tensor, environments: Tensor | slice = slice(None)) -> CensoredReadings:
        return CensoredReadings(super().readings_of(signal, environments), self.limits)

    def log_likelihood(self, x: Tensor, signal: Tensor) -> Tensor:
        limits, x = (self.standardise(each).to(signal) for each in (self._limits_of(x), x))
        return CensoredReadings(self.instruments.readings(signal), limits).log_prob(x)

    def residuals(self, x: Tensor, signal: Tensor) -> Tensor:
        readings = self.like(self.readings_of(signal), x)
        return (readings.residuals(x[..., : len(self.mean)]) / self.scale).nan_to_num()

    def efficiency(self, signal: Tensor, x: Tensor) -> Tensor:
        return self.like(self.readings_of(signal), x).efficiency().clamp(0, 1)

    def _limits_of(self, x: Tensor) -> Tensor:
        """(2, ..., d). A value that only rounding sets apart from its limit is that limit."""
        values, covariates = x.tensor_split([len(self.mean)], -1)
        if self.effects is None or not covariates.shape[-1]:
            return self.limits
        limits = torch.stack([limit - covariates @ self.effects for limit in self.limits])
        return values.where((values - limits).abs() <= ROUNDING * (values.abs() + self.scale), limits)
