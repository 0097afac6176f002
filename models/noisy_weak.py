"""The noisy system, with interventions that set a mean of ±1."""

from pathlib import Path

import numpy as np

from .noisy import N, against_supervision, shortfall, system
from .study import Result, Study, false_edges


def run(draw: int, _: Path) -> Result:
    return against_supervision(
        system(draw, intervened_means=np.random.default_rng([draw, 1]).choice([-1, 1], N))
    )


STUDY = Study(run, range(13_000, 13_005), [shortfall(0.05), false_edges(0.95)], slow=True)
