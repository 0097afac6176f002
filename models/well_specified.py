"""Systems that meet the assumptions, a quarter of them noisy and a quarter without edges: does check() cry wolf?"""

from pathlib import Path

import numpy as np

from pyro_crl import Simulation, simulate

from .calibration import fit_and_claim, size
from .study import Goal, Result, Study, mixing


def system(draw: int) -> Simulation:
    n, kind = size(draw), draw % 20 // 5
    return simulate(
        n,
        n_columns=10 if kind == 2 else n,
        measurement_noise=0.3 * (kind == 2),
        weights=np.zeros((n, n)) if kind == 3 else None,
        mixing=mixing(draw),
        seed=draw,
    )


def run(draw: int, _: Path) -> Result:
    return fit_and_claim(system(draw))


GOALS = [Goal("draws that fail check()", lambda table: (~table.ok).sum(), most=2)]
STUDY = Study(run, range(25_000, 25_020), GOALS, slow=True)
