"""The scales of the shifts' errors, in the model of :mod:`.line_model`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from .line_model import DEPARTURES, DRIFTS, INFLATIONS, OFFSETS, Grid, log_density, pick
from .shifts import Shifts

PRIORS = {"offsets": OFFSETS, "inflations": INFLATIONS, "drifts": DRIFTS, "departures": DEPARTURES}


@dataclass(frozen=True)
class Errors:
    """Each scale is (..., groups, 1), but for the offsets, which both groups share. Variances are (..., groups, E)."""

    shifts: Shifts
    offsets: np.ndarray
    inflations: np.ndarray
    drifts: np.ndarray
    departures: np.ndarray

    @classmethod
    def least(cls, shifts: Shifts) -> Self:
        return cls(
            shifts,
            np.zeros((1, 1)),
            np.zeros((2, 1)),
            np.zeros((2, 1)),
            np.full((2, 1), DEPARTURES.values[0]),
        )

    @cached_property
    def shared(self) -> np.ndarray:
        """The variance of what each experiment's rows share."""
        offsets = self.offsets * np.array([[self.shifts.space.leak], [1]])
        return np.asarray(self.inflations * self.shifts.errors + self.drifts + offsets)

    def variances(self, reaches: np.ndarray, e: slice = slice(None)) -> np.ndarray:  # noqa: B008
        """Given the squared length of what its line gives each experiment."""
        departures = self.departures**2 * reaches[e] / self.shifts.dimensions.clip(min=1)
        return np.asarray(self.shifts.errors[:, e] + self.shared[..., e] + departures)

    def redrawn(self, squares: np.ndarray, reaches: np.ndarray, rng: np.random.Generator) -> Self:
        """Each scale in turn, given the errors' (groups, E) squared lengths."""
        errors = self
        for name, prior in PRIORS.items():
            options = replace(errors, **{name: prior.values[:, None, None]})  # type: ignore[arg-type]
            each = log_density(
                squares, options.variances(reaches), options.shared, self.shifts.dimensions
            ).sum(-1)
            drawn = [_drawn(prior, own, rng) for own in ([each.sum(1)] if prior is OFFSETS else each.T)]
            errors = replace(errors, **{name: np.array(drawn)[:, None]})  # type: ignore[arg-type]
        return errors


def _drawn(prior: Grid, log_likelihood: np.ndarray, rng: np.random.Generator) -> float:
    return float(prior.values[pick(prior.log_probs + log_likelihood, rng)])
