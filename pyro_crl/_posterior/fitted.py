"""One graph of a fitted program, with its mechanisms at their centre and the most probable targets."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._environments.records import Measured
from .._model.drift import draw_noise
from .._model.escapes import log_odds_of
from .._model.observation import Reduced
from .._model.program import Guide, Model
from .._model.scm import SCM
from .filling import NEIGHBOURS, filled

SIMULATED, SIMULATED_VALUES = 16_000, 1 << 22  # budgets of the rows that missing values are filled from


@dataclass(frozen=True)
class Fitted:
    """An ``environment`` is a position, or None for no intervention. Values are (rows, columns)."""

    model: Model
    guide: Guide
    index: int = 0

    @property
    def graph(self) -> Tensor:
        """The edges that the mechanisms read."""
        return self.model._acting(self.index)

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

    def perturbed(self, rows: int, environment: int | None) -> Tensor | None:
        """Draws of which rows do not escape; None if none can."""
        if self.model._escapes is None or environment is None:
            return None
        return torch.rand(rows) >= log_odds_of(self.model._escapes.standard[0, environment]).sigmoid()

    def draw(self, rows: int, environment: int | None, perturbed: Tensor | None = None) -> Tensor:
        """Latents. Rows that are not ``perturbed`` follow the usual mechanisms."""
        z = self.scm(environment).solve(noise := self.noise(rows))
        return z if perturbed is None else z.where(perturbed[:, None], self.scm(None).solve(noise))

    def measure(
        self, z: Tensor, environment: int | None, perturbed: Tensor | None = None, like: Tensor | None = None
    ) -> Tensor:
        """Rows as the observation takes them."""
        return self.model._observation.measure(
            z[None], torch.tensor(self.index), environment, perturbed, like
        )[0]

    def prepared(self, x: np.ndarray, known: np.ndarray, environment: int | None) -> Tensor:
        """Likewise, from measurements. Only a model with noise can leave a missing value out."""
        rows = self.model._observation.prepared(torch.from_numpy(x), torch.from_numpy(known))
        if not isinstance(self.model._observation, Reduced) or not rows.isnan().any():
            return rows
        places = range(len(self.model.targets)) if environment is None else [environment]
        count = max(NEIGHBOURS, min(SIMULATED, SIMULATED_VALUES // rows.shape[1]) // len(places))
        # A generator of its own leaves torch's alone, so threads can do this at the same time.
        noise = torch.from_numpy(np.random.default_rng(0).normal(size=(len(places), count, len(self.graph))))
        latents = [self.scm(e).solve(own) for e, own in zip(places, noise, strict=True)]
        return filled(rows, torch.cat([self.measure(z, environment) for z in latents]))

    def estimate(self, x: Tensor, environment: int | None = None) -> Tensor:
        return self.model._observation.estimate(x[None], torch.tensor(self.index), environment)[0]

    @torch.no_grad()
    def unmix(self, rows: Measured, environment: int | None) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, len(self.graph)))
        return np.concatenate(
            [self.estimate(self.prepared(*part, environment), environment).numpy() for part in rows]
        )

    def candidates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.model._observation.candidates(x, torch.tensor(self.index))
