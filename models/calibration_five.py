"""The weak edges of ``calibration``, among five latents: n edges, and 2,000 rows an environment."""

from pathlib import Path

import numpy as np
import pandas as pd

from pyro_crl import Simulation, simulate

from .calibration import brier_score, fit_and_claim
from .claims import calibration_error, pooled, report, sure_and_true
from .study import Goal, Result, Study, mixing


def system(n: int, draw: int) -> Simulation:
    rng = np.random.default_rng([draw, 1])
    weights = simulate(n, rows=2, seed=draw).graph * rng.normal(0, rng.choice([0.2, 1], (n, n)))
    means = rng.choice([-2, 2], n)
    return simulate(n, rows=2000, weights=weights, intervened_means=means, mixing=mixing(draw), seed=draw)


def run(draw: int, _: Path) -> Result:
    return fit_and_claim(system(5, draw))


def dismissed_and_true(table: pd.DataFrame) -> float:
    found = pooled(table, "edge_claims")
    return float(found.true[found.p < 0.02].mean())


GOALS = [
    Goal("calibration error", lambda table: calibration_error(pooled(table, "edge_claims")), most=0.05),
    Goal("Brier score", brier_score, most=0.065),
    sure_and_true(0.95, "edge"),
    Goal("share that are true, of the edges below 0.02", dismissed_and_true, most=0.03),
]
STUDY = Study(run, range(30_000, 30_020), GOALS, report=report, slow=True)
