"""The calibration study's systems in ten columns, with noise of 30% of each one's standard deviation."""

from pathlib import Path

from pyro_crl import Simulation

from . import calibration
from .claims import report, sure_and_true
from .study import Result, Study


def system(draw: int) -> Simulation:
    return calibration.system(draw, n_columns=10, measurement_noise=0.3)


def run(draw: int, _: Path) -> Result:
    return calibration.fit_and_claim(system(draw))


GOALS = [sure_and_true(0.9, "edge"), sure_and_true(0.9, "target")]
STUDY = Study(run, range(21_000, 21_020), GOALS, report=report, slow=True)
