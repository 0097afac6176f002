"""One graph of a fitted program, with its mechanisms at their centre and the most probable targets."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._model.drift import draw_noise
from .._model.program import Guide, Model
from .._model.scm import SCM


@dataclass(frozen=True)
class Fitted:
    """An ``environment`` is a position, or None for no intervention. Values are (rows, columns)."""

    model: Model
    guide: Guide
    index: int = 0

    @property
    def graph(self) -> Tensor:
        return self.model.graphs[self.index]

    def targets(self, environment: int | None) -> Tensor:
        return self.model.targets[environment or 0, 0] & (environment is not None)

    def edges(self, environment: int | None) -> Tensor:
        """Those that the environment leaves uncut."""
        return self.graph & ~self.targets(environment)

    def scm(self, environment: int | None) -> SCM:
        centre = self.guide._mechanisms.centre(torch.tensor([self.index]), torch.tensor([environment or 0]))
        return self.model._mechanisms.latents(centre, self.graph[None], self.targets(environment)[None])

    def noise(self, rows: int) -> Tensor:
        """Draws of the noise terms."""
        if self.model._drift is None:
            return torch.randn(rows, len(self.graph), dtype=torch.float64)
        return draw_noise(self.model._drift.tails[0].expand(rows, -1))

    def draw(self, rows: int, environment: int | None) -> Tensor:
        """Latents."""
        return self.scm(environment).solve(self.noise(rows))

    def measure(self, z: Tensor, environment: int | None) -> Tensor:
        return self.model._observation.measure(z[None], torch.tensor(self.index), environment)[0]

    def estimate(self, x: Tensor, environment: int | None = None) -> Tensor:
        return self.model._observation.estimate(x[None], torch.tensor(self.index), environment)[0]

    @torch.no_grad()
    def unmix(self, x: np.ndarray, environment: int | None) -> np.ndarray:
        return np.ascontiguousarray(self.estimate(torch.from_numpy(x), environment).numpy())

    def candidates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.model._observation.candidates(x, torch.tensor(self.index))
