"""The calibration study's systems, with means and scales that are nonlinear in the parents."""

from pathlib import Path

from pyro_crl import Simulation

from . import calibration
from .claims import report, sure_and_true
from .study import Result, Study


def system(draw: int) -> Simulation:
    return calibration.system(draw, mechanisms="location_scale")


def run(draw: int, _: Path) -> Result:
    return calibration.fit_and_claim(system(draw))


GOALS = [sure_and_true(0.9, "edge"), sure_and_true(0.9, "target")]
STUDY = Study(run, range(22_000, 22_020), GOALS, report=report, slow=True)
