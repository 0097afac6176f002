"""Small systems of every kind that the library fits, for ``python -m models regress``."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyro_crl import Simulation

from . import clean, doubtful, flawed, screens
from .clean import size, usual

ROWS = 1500


@dataclass(frozen=True)
class Problem:
    """A system, and what ``infer`` is told of it. With batches, the data are passed as one long table."""

    truth: Simulation
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def data(self) -> Any:
        return self.truth.to_frame() if "env_column" in self.arguments else self.truth.envs


BATCHED = {"env_column": "environment", "covariates": ["batch"]}


def _first_rows(truth: Simulation, rows: int = ROWS) -> Simulation:
    envs, latents = ({e: x[:rows] for e, x in each.items()} for each in (truth.envs, truth.latents))
    return replace(truth, envs=envs, latents=latents)


def _small(draw: int, **changes: Any) -> Simulation:
    return usual(draw, size(draw), rows=ROWS, **changes)


def _clipped(draw: int) -> Problem:
    """Noisy readings, of which the highest tenth in each column read as the instrument's limit."""
    truth = usual(draw, rows=ROWS, n_columns=8, measurement_noise=0.2)
    limits = np.quantile(np.concatenate(list(truth.envs.values())), 0.9, axis=0)
    return Problem(replace(truth, envs={e: x.clip(max=limits) for e, x in truth.envs.items()}))


def _paired(draw: int) -> Problem:
    """Two interventions on each of two latents, and no control."""
    targets = np.repeat(np.eye(2, dtype=bool), 2, axis=0)
    truth = usual(draw, rows=ROWS, targets=targets, intervened_means=[[-2, 0], [2, 0], [0, -2], [0, 2]])
    return Problem(truth, {"pairs": [(0, 1), (2, 3)], "observational": None})


def _screen(draw: int, **changes: Any) -> Problem:
    truth = screens.screen(draw, n=size(draw), guides=12, n_columns=60, rows=150, background=1, **changes)
    return Problem(truth, BATCHED | {"observational": list(range(screens.CONTROLS))})


def _unchanged(draw: int) -> Problem:
    """Three environments, of which none has an intervention."""
    noisy: dict[str, Any] = {"n_columns": 10, "measurement_noise": 0.3} if draw % 2 else {}
    return Problem(usual(draw, rows=ROWS, targets=np.zeros((3, 2)), **noisy))


# Each kind of system, and the number of its draws. Errors of the flow pass for edges only where there are many rows,
# so the systems without an edge, and those with flaws, have 10,000 rows an environment.
KINDS: dict[str, tuple[Callable[[int], Problem], int]] = {
    "linear": (lambda draw: Problem(_small(draw)), 4),
    "weak_edges": (lambda draw: Problem(doubtful.small(draw)), 6),
    "no_edge": (lambda draw: Problem(clean.no_edge(draw)), 4),
    "flawed": (lambda draw: Problem(flawed.imperfect(draw)), 10),
    "five_latents": (lambda draw: Problem(usual(draw, 5, rows=ROWS)), 2),
    "curved": (lambda draw: Problem(_small(draw, mechanisms="location_scale")), 4),
    "non_gaussian": (lambda draw: Problem(_first_rows(clean.non_gaussian(draw))), 3),
    "many_columns": (lambda draw: Problem(_small(draw, n_columns=12)), 3),
    "noisy": (lambda draw: Problem(_small(draw, n_columns=10, measurement_noise=0.3)), 3),
    "missing": (lambda draw: Problem(_small(draw, n_columns=10, measurement_noise=0.3, missing=0.1)), 2),
    "clipped": (_clipped, 2),
    "batches": (
        lambda draw: Problem(_small(draw, n_columns=10, measurement_noise=0.2, batches=2), BATCHED),
        2,
    ),
    "spare_experiments": (lambda draw: Problem(doubtful.spare(draw)), 3),
    "double_targets": (lambda draw: Problem(_first_rows(clean.double_targets(draw)), {"max_targets": 2}), 1),
    "paired": (_paired, 2),
    "soft": (lambda draw: Problem(_first_rows(clean.soft(draw)), {"interventions": "soft"}), 2),
    "counts": (_screen, 4),
    "continuous_screen": (lambda draw: _screen(draw, depth=None, measurement_noise=0.5), 2),
    "unchanged": (_unchanged, 2),
    "weak_guides": (lambda draw: _screen(draw, strengths=(0.8, 1.5)), 4),
}
