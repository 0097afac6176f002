"""Two or three latents, few rows and many weak edges: does 0.8 mean 0.8?"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_crl import Simulation, simulate

from .claims import calibration_error, claims, pooled, report, sure_and_true
from .study import Goal, Result, Study, mixing, score, timed_fit, verdict


def size(draw: int) -> int:
    """Each number of latents meets each mixing."""
    return 2 + draw // 2 % 2


def system(draw: int, **changes: Any) -> Simulation:
    rng, n = np.random.default_rng([draw, 1]), size(draw)
    rows = round(200 * 10 ** rng.uniform())
    weights = np.triu(rng.normal(0, rng.choice([0.2, 1], (n, n))) * (rng.random((n, n)) < 0.5), 1)
    usual: dict[str, Any] = {"rows": rows, "weights": weights, "intervened_means": rng.choice([-2, 2], n)}
    return simulate(n, mixing=mixing(draw), seed=draw, **usual | changes)


def fit_and_claim(truth: Simulation, **arguments: Any) -> Result:
    post, seconds = timed_fit(truth.envs, **arguments)
    return score(post, truth, seconds) | claims(post, truth) | verdict(post)


def run(draw: int, _: Path) -> Result:
    return fit_and_claim(system(draw))


def brier_score(table: pd.DataFrame) -> float:
    found = pooled(table, "edge_claims")
    return float(((found.p - found.true) ** 2).mean())


GOALS = [
    Goal("calibration error", lambda table: calibration_error(pooled(table, "edge_claims")), most=0.04),
    sure_and_true(0.95, "edge"),
    Goal("Brier score", brier_score, most=0.095),
    Goal("median seconds", lambda table: table.seconds.median(), most=25),
]
STUDY = Study(run, range(20_000, 20_150), GOALS, report=report, slow=True)
