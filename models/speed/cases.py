"""What the benchmark fits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pyro_crl import Simulation, simulate

from ..scores.recovery import Method
from ..systems import clean, files
from ..systems.program import mixing

SEED = 30_000
LATENTS, COLUMNS, ROWS, ENVIRONMENTS = 2, 10, 10_000, 3  # of the case from which the others grow


@dataclass(frozen=True)
class Case:
    system: Callable[[int, Path], Simulation]
    draws: int = 1
    arguments: dict[str, Any] = field(default_factory=dict)
    needs_data: bool = False
    method: Method = "pearson"


def _file(stem: str, **arguments: Any) -> Case:
    return Case(
        lambda draw, folder: files.published(folder / "published" / f"{stem}_{draw}.npz"), 3, arguments, True
    )


def _grown(
    n: int = LATENTS, columns: int = COLUMNS, rows: int = ROWS, environments: int = ENVIRONMENTS
) -> Case:
    """The experiments take the latents in turn."""
    targets = np.eye(n + 1, n, -1, dtype=bool)[[0, *(1 + np.arange(environments - 1) % n)]]
    return Case(lambda draw, _: simulate(n, n_columns=columns, rows=rows, targets=targets, seed=SEED + draw))


def _simulated(n: int, draws: int, method: Method = "pearson", **arguments: Any) -> Case:
    def system(draw: int, _: Path) -> Simulation:
        usual: dict[str, Any] = {"mixing": mixing(draw), "seed": SEED + draw}
        return simulate(n, **usual | arguments)

    return Case(system, draws, method=method)


def _tunnel(_: int, folder: Path) -> Simulation:
    tables = files.tunnel(folder / "light_tunnel").values()
    envs, latents = (
        dict(enumerate(table[columns].to_numpy(float) for table in tables))
        for columns in (files.SENSORS, files.LATENTS)
    )
    return Simulation(envs, latents, np.zeros((5, 5)), np.eye(6, 5, -1, dtype=bool))


CASES = {
    "bivariate": _file("bivariate"),
    "mlp_mixing": _file("mlp_mixing"),
    "ten_latents": _simulated(10, 2),
    "nonlinear": _simulated(3, 3, "spearman", mechanisms="location_scale"),
    "light_tunnel": Case(_tunnel, 1, {"n_latents": 5}, needs_data=True),
    "paper": Case(lambda draw, _: clean.paper(SEED + draw, 200_000), 3),
    "linear": _simulated(5, 3, n_columns=20, mixing="linear"),
    "twenty_latents": _simulated(20, 1),
    "million": _grown(4, 20, 200_000, 5),
    "base": _grown(),
    "rows": _grown(rows=10 * ROWS),
    "columns": _grown(columns=10 * COLUMNS),
    "environments": _grown(environments=10 * ENVIRONMENTS),
}
