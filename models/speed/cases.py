"""What the benchmark fits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pyro_crl import Simulation, simulate

from .. import paper
from ..study import published

SEED = 30_000
LATENTS, COLUMNS, ROWS, ENVIRONMENTS = 2, 10, 10_000, 3  # of the case from which the others grow


@dataclass(frozen=True)
class Case:
    system: Callable[[int, Path], Simulation]
    draws: int = 1
    arguments: dict[str, Any] = field(default_factory=dict)
    needs_data: bool = False


def _file(stem: str, **arguments: Any) -> Case:
    return Case(
        lambda draw, folder: published(folder / "published" / f"{stem}_{draw}.npz"), 3, arguments, True
    )


def _grown(
    n: int = LATENTS, columns: int = COLUMNS, rows: int = ROWS, environments: int = ENVIRONMENTS
) -> Case:
    """The experiments take the latents in turn."""
    targets = np.eye(n + 1, n, -1, dtype=bool)[[0, *(1 + np.arange(environments - 1) % n)]]
    return Case(lambda draw, _: simulate(n, n_columns=columns, rows=rows, targets=targets, seed=SEED + draw))


CASES = {
    "bivariate": _file("bivariate"),
    "bivariate_quick": _file("bivariate", effort="quick"),
    "mlp_mixing": _file("mlp_mixing"),
    "paper": Case(lambda draw, _: paper.system(SEED + draw, 200_000), 3),
    "linear": Case(lambda draw, _: simulate(5, n_columns=20, mixing="linear", seed=SEED + draw), 3),
    "base": _grown(),
    "rows": _grown(rows=10 * ROWS),
    "columns": _grown(columns=10 * COLUMNS),
    "environments": _grown(environments=10 * ENVIRONMENTS),
    "million": _grown(4, 20, 200_000, 5),
    "ten_latents": _grown(10, 10, ROWS, 11),
    "latents": _grown(10 * LATENTS, 10 * LATENTS, ROWS, 10 * LATENTS + 1),
}
