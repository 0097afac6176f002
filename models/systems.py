"""Linear systems that a study can change in ways that ``simulate`` does not offer."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pyro_crl import Simulation, simulate
from pyro_crl._simulation.mixings import MIXINGS

from .study import mixing

ROWS = 10_000


@dataclass
class System:
    """The noise terms' (environments, n) ``means`` and ``scales``, and which latents are ``cut`` from parents."""

    weights: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    cut: np.ndarray
    draw: int
    rng: np.random.Generator

    @classmethod
    def of(cls, n: int, draw: int) -> Self:
        """A control and a perfect intervention on each latent, drawn as ``simulate`` does."""
        usual, rng = simulate(n, rows=2, seed=draw), np.random.default_rng([draw, 1])
        means = usual.targets * rng.choice([-1, 1], n) * rng.uniform(1.5, 2.5, n)
        return cls(
            usual.weights, means, np.tile(rng.uniform(0.7, 1.3, n), (n + 1, 1)), usual.targets, draw, rng
        )

    def add_environment(self) -> int:
        """A copy of the control, for the caller to change."""
        self.means, self.scales, self.cut = (
            np.vstack([x, x[0]]) for x in (self.means, self.scales, self.cut)
        )
        return len(self.cut) - 1

    def shift(self) -> float:
        return float(self.rng.choice([-1, 1]) * self.rng.uniform(1.5, 2.5))

    def latents(self, hidden: np.ndarray | float = 0.0, noise: np.ndarray | None = None) -> np.ndarray:
        """(environments, rows, n). A ``hidden`` cause is added to each latent that is not cut.

        The ``noise`` terms are standard normal, unless they are given.
        """
        noise = self.rng.normal(size=(len(self.cut), ROWS, len(self.weights))) if noise is None else noise
        noise = self.means[:, None] + self.scales[:, None] * noise + hidden * ~self.cut[:, None]
        return noise @ np.linalg.inv(np.eye(len(self.weights)) - self.weights * ~self.cut[:, None])

    def mix(self, latents: np.ndarray) -> np.ndarray:
        return MIXINGS[mixing(self.draw)](latents, latents.shape[-1], self.rng)

    def simulation(self, x: np.ndarray, latents: np.ndarray) -> Simulation:
        targets = (self.cut | (self.means != 0))[: len(x)]
        return Simulation(dict(enumerate(x)), dict(enumerate(latents)), self.weights, targets)
