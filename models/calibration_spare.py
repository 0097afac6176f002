"""The calibration study's systems, with two spare experiments and two that changed nothing."""

from pathlib import Path

import numpy as np

from pyro_crl import Simulation

from . import calibration
from .claims import report, sure_and_true
from .study import Result, Study


def system(draw: int) -> Simulation:
    rng, n = np.random.default_rng([draw, 2]), calibration.size(draw)
    hit = [n, *rng.permutation([*range(n), *rng.integers(n, size=2), n, n])]
    targets = np.eye(n + 1, n, dtype=bool)[hit]
    return calibration.system(draw, targets=targets, intervened_means=rng.choice([-2, 2], targets.shape))


def run(draw: int, _: Path) -> Result:
    return calibration.fit_and_claim(system(draw))


GOALS = [sure_and_true(0.9, "edge"), sure_and_true(0.9, "target")]
STUDY = Study(run, range(23_000, 23_020), GOALS, report=report, slow=True)
