"""The calibration study's systems, with means and scales that are nonlinear in the parents."""

from pathlib import Path

import pandas as pd

from pyro_crl import Simulation

from . import calibration
from .claims import calibration_error, pooled, report, sure_and_true
from .study import Goal, Result, Study


def system(draw: int) -> Simulation:
    return calibration.system(draw, mechanisms="location_scale")


def run(draw: int, _: Path) -> Result:
    return calibration.fit_and_claim(system(draw))


def brier_ratio(table: pd.DataFrame) -> float:
    """The prior gives each ordered pair of latents an edge with probability ¼."""
    return calibration.brier_score(table) / float(((pooled(table, "edge_claims").true - 0.25) ** 2).mean())


GOALS = [
    Goal("calibration error", lambda table: calibration_error(pooled(table, "edge_claims")), most=0.06),
    Goal("Brier score over the prior's", brier_ratio, most=0.7),
    sure_and_true(0.93, "edge"),
    sure_and_true(0.9, "target"),
]
STUDY = Study(run, range(22_000, 22_060), GOALS, report=report, slow=True)
