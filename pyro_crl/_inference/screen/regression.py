"""A Bayesian linear regression of many coordinates on the same features, which takes and gives up one row at a time."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass
class Regression:
    """The posterior of the (m, D) coefficients. Their D columns are independent, and share one ``covariance``."""

    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(
        cls,
        features: np.ndarray,
        values: np.ndarray,
        variances: np.ndarray,
        precision: np.ndarray,
        pull: np.ndarray,
    ) -> Self:
        """From (rows, m) features, (rows, D) values and each row's variance.

        The prior has this precision, and ``pull`` is that times its mean.
        """
        weighted = features.T / variances
        covariance = np.linalg.inv(precision + weighted @ features)
        return cls(covariance @ (pull + weighted @ values), (covariance + covariance.T) / 2)

    def add(self, features: np.ndarray, values: np.ndarray | float, precision: float) -> None:
        """Observe one row. With its precision negated, this takes the row away again."""
        along = self.covariance @ features
        gain = along * precision / (1 + precision * features @ along)
        self.mean += np.outer(gain, values - features @ self.mean)
        self.covariance -= np.outer(gain, along)

    def reset(self, feature: int, variance: float) -> None:
        """Give a prior to a feature that no row has. It may be one beyond the last."""
        if feature == len(self.mean):
            self.mean, self.covariance = np.pad(self.mean, ((0, 1), (0, 0))), np.pad(self.covariance, (0, 1))
        self.mean[feature] = self.covariance[feature] = self.covariance[:, feature] = 0
        self.covariance[feature, feature] = variance

    def draw(self, dimensions: int, rng: np.random.Generator) -> np.ndarray:
        """Coefficients, for values that fill only so many of their D dimensions."""
        noise = rng.normal(size=self.mean.shape) * (dimensions / max(self.mean.shape[1], 1)) ** 0.5
        return np.asarray(self.mean + np.linalg.cholesky(self.covariance) @ noise)
