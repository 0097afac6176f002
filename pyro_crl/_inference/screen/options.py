"""How well each place predicts one experiment's shift from the others': no line, one of theirs, or a new one."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .line_model import LENGTHS, OVERLAP, STRENGTHS, Values, log_density, log_sum
from .regression import Regression
from .replicates import Group

SIGNED = np.r_[STRENGTHS.values, -STRENGTHS.values]
# Of the lengths in both groups. A direction has some length in at least one.
BOTH_LENGTHS = np.add.outer(LENGTHS.log_probs, LENGTHS.log_probs) - np.log(0.75)
BOTH_LENGTHS[0, 0] = -np.inf


@dataclass(frozen=True)
class Prediction:
    """In one group of coordinates, from a regression whose last features are the lines.

    Attributes:
        square, variance: of what the baseline and the covariates leave of the shift; the variance is a coordinate's.
        overlaps, squares: (lines, 1), of each direction's mean with that remainder and with itself.
        covariances, doubts: (lines, 1), of each direction with the baseline and the covariates' part, and with itself.
    """

    square: float
    variance: float
    shared: float
    departure: float
    dimensions: int
    overlaps: np.ndarray
    squares: np.ndarray
    covariances: np.ndarray
    doubts: np.ndarray

    @classmethod
    def of(
        cls, fit: Regression, design: np.ndarray, group: Group, e: int, shared: float, departure: float
    ) -> Self:
        c = len(design)
        left, along, lines = (
            group.shifts[e] - design @ fit.mean[:c],
            design @ fit.covariance[:c],
            fit.mean[c:],
        )
        each = lines @ left, np.einsum("kd,kd->k", lines, lines), along[c:], fit.covariance.diagonal()[c:]
        variance = group.errors[e] + shared + along[:c] @ design
        return cls(left @ left, variance, shared, departure, group.dimensions, *(x[:, None] for x in each))

    def log_density(self, strengths: np.ndarray, spread: Values) -> np.ndarray:
        """On each line with these strengths, and with a further error of this squared length."""
        square = self.square + strengths * (strengths * self.squares - 2 * self.overlaps)
        variance = self.variance + strengths * (2 * self.covariances + strengths * self.doubts)
        return self.beside(square, variance, spread)

    def beside(self, square: Values, variance: Values, spread: Values) -> np.ndarray:
        return log_density(square, variance + spread / max(self.dimensions, 1), self.shared, self.dimensions)


@dataclass(frozen=True)
class Options:
    """Log joint densities of the shift.

    Attributes:
        joined: (lines, strengths).
        lengths: (lengths, lengths), on a new line that overlaps no other.
        new: on any new line.
    """

    none: float
    joined: np.ndarray
    lengths: np.ndarray
    new: float

    @classmethod
    def of(cls, groups: list[Prediction], strength_prior: np.ndarray, used: np.ndarray) -> Self:
        """``used`` is a mask of the lines that have an experiment."""
        squares, spreads = sum(g.squares for g in groups), LENGTHS.values**2
        none = sum(g.beside(g.square, g.variance, 0.0) for g in groups)
        joined = sum(g.log_density(SIGNED, (g.departure * SIGNED) ** 2 * squares) for g in groups)
        alone = [g.beside(g.square, g.variance, spreads) for g in groups]

        # The share of another line's direction is integrated out by Laplace's method.
        precision = OVERLAP**-2 + sum(g.squares / g.variance for g in groups)
        shares = np.asarray(sum(g.overlaps / g.variance for g in groups) / precision)
        log_prior = -((shares / OVERLAP) ** 2 + np.log(precision * OVERLAP**2))[:, 0] / 2
        related = (_any_lengths(*(g.log_density(shares, spreads) for g in groups)) + log_prior)[used]
        new = _any_lengths(*alone)
        if len(related):
            new = np.logaddexp(new, log_sum(related) - np.log(len(related))) - np.log(2)
        return cls(float(none), joined + strength_prior, np.add.outer(*alone) + BOTH_LENGTHS, float(new))


def _any_lengths(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Sum each group's (..., lengths) log-densities under ``BOTH_LENGTHS``."""
    first, second = first + LENGTHS.log_probs, second + LENGTHS.log_probs
    either = log_sum(first[..., 1:]) + log_sum(second), first[..., 0] + log_sum(second[..., 1:])
    return np.asarray(np.logaddexp(*either) - np.log(0.75))
