"""Ten experiments on three latents in twelve columns: eight of different strengths, and two that failed."""

from pathlib import Path

import numpy as np

from pyro_crl import simulate

from .study import CURVED_GOALS, Result, Study, fit_and_score, mixing, n_found, right_targets

NONE = 3


def run(draw: int, _: Path) -> Result:
    rng = np.random.default_rng([draw, 1])
    hit = [NONE, *rng.permutation([0, 1, 2, *rng.integers(3, size=5), NONE, NONE])]
    means = rng.choice([-1, 1], (11, 3)) * rng.uniform(1.5, 2.5, (11, 3))
    targets = np.eye(4, 3, dtype=bool)[hit]
    return fit_and_score(
        simulate(3, n_columns=12, targets=targets, intervened_means=means, mixing=mixing(draw), seed=draw)
    )


GOALS = [*CURVED_GOALS, n_found(4), right_targets(0.95)]
STUDY = Study(run, range(7000, 7005), GOALS)
