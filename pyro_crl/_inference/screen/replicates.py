"""From the replicates' mean signals to those of their environments.

    mean of a replicate = that of its environment + its covariates · their effects + its own error + its rows'

The effects are measured within environments alone, where no experiment can pass for them.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from .line_model import BROAD
from .space import Space

# The variances that a replicate's own error may have, as a share of a row's.
VARIANCES = np.r_[0, np.geomspace(1e-4, 30, 48)]


@dataclass(frozen=True)
class Group:
    """The environments in one group of coordinates, which fill so many ``dimensions``.

    Attributes:
        shifts: (E, ·), less what the covariates' estimated effects give them.
        errors: (E,), the variance of a coordinate, but for the error of those effects.
        effects: (c, ·).
        information: (c, c), the inverse covariance of the effects on a coordinate.
    """

    shifts: np.ndarray
    dimensions: int
    errors: np.ndarray
    effects: np.ndarray
    information: np.ndarray


@dataclass(frozen=True)
class Replicates:
    """Of U replicates. Where the user names none, each environment is one.

    Attributes:
        environment, sizes: (U,).
        design: (U, c), their mean covariates.
        means: (U, d), of their signals.
        scatter, products: (c, c) and (c, d), of the covariates with themselves and with the signals, within them.
    """

    environment: np.ndarray
    sizes: np.ndarray
    design: np.ndarray
    means: Tensor
    scatter: np.ndarray
    products: Tensor

    def design_of_environments(self, controls: Tensor) -> np.ndarray:
        usual = controls.cpu().numpy()[self.environment] * self.sizes
        return np.asarray(self._averaging(self.sizes)[0] @ self.design - usual @ self.design / usual.sum())

    def pooled(self, space: Space, group: int) -> Group:
        """By generalised least squares, with the variance that has the largest restricted likelihood."""
        means, products = (space.coordinates(x)[group].double().numpy() for x in (self.means, self.products))
        variances = VARIANCES if len(self.sizes) > self.environment[-1] + 1 else VARIANCES[:1]
        fits = (self._given(variance, means, products, space.dimensions[group]) for variance in variances)
        return max(fits, key=lambda fit: fit[0])[1]

    def _given(
        self, variance: float, means: np.ndarray, products: np.ndarray, dimensions: int
    ) -> tuple[float, Group]:
        weights = 1 / (1 / self.sizes + variance)
        averaging, totals = self._averaging(weights)
        design, shifts = averaging @ self.design, averaging @ means
        varied, left = self.design - design[self.environment], means - shifts[self.environment]
        information, products = (
            self.scatter + varied.T * weights @ varied,
            products + varied.T * weights @ left,
        )
        precision = information + np.eye(len(information)) / BROAD
        # What no environment measures is left at 0, where rounding would otherwise decide it.
        effects = np.linalg.pinv(information, 1e-6, hermitian=True) @ products
        volume = np.log(totals).sum() - np.log(weights).sum() + np.linalg.slogdet(precision)[1]
        squares = weights @ (left**2).sum(1) - (products * effects).sum()
        found = Group(shifts - design @ effects, dimensions, 1 / totals, effects, information)
        return -(dimensions * volume + squares) / 2, found

    def _averaging(self, weights: np.ndarray) -> tuple[csr_array, np.ndarray]:
        """The (E, U) matrix of weighted means, and each environment's total weight."""
        totals, places = np.bincount(self.environment, weights), np.arange(len(weights))
        return csr_array((weights / totals[self.environment], (self.environment, places))), totals
