"""One graph of a fitted program, with its mechanisms at their centre and the most probable targets."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import TransformedDistribution

from .._environments.records import Measured
from .._model.guide import Guide
from .._model.observation import Reduced
from .._model.program import Model
from .._model.scm import SCM
from .._model.sites import Sites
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
        centre = self._centre(environment or 0)
        return self.model._mechanisms.latents(centre, self.graph[None], self.targets(environment)[None])

    def noise(self, rows: int, environment: int | None, targeted: Tensor | None = None) -> Tensor:
        """Draws of the mechanisms' noise terms, without the drift. By default the targets are the environment's."""
        model, place = self.model, environment or 0
        targeted = self.targets(environment) if targeted is None else targeted
        sites = model._undrifted(self._centre(place), place)
        law = TransformedDistribution(
            model._independent(sites), model.noise_transforms(sites, targeted[None, None])
        )
        return law.expand((1, rows)).sample()[0] * model._signs

    def _centre(self, place: int) -> Sites:
        return self.guide._mechanisms.centre(torch.tensor([self.index]), torch.tensor([place]))

    @property
    def escapes(self) -> Tensor | None:
        """(E,): the share of each environment's rows that escape; None if none can."""
        return self.model._fitted.all()["escapes"][:, 0].sigmoid() if self.model._escapes else None

    def perturbed(self, rows: int, environment: int | None) -> Tensor | None:
        """Draws of which rows do not escape; None if none can."""
        return (
            None
            if self.escapes is None or environment is None
            else torch.rand(rows) >= self.escapes[environment]
        )

    def draw(self, rows: int, environment: int | None, perturbed: Tensor | None = None) -> Tensor:
        """Latents. Rows that are not ``perturbed`` follow the usual mechanisms."""
        z = self.scm(environment).solve(self.noise(rows, environment))
        if perturbed is None:
            return z
        return z.where(
            perturbed[:, None], self.scm(None).solve(self.noise(rows, environment, self.targets(None)))
        )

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
