"""The layout of Theorem 4.3: eight latents, two interventions on each, and no observational rows."""

from pathlib import Path

import numpy as np

from pyro_crl import simulate

from .study import CURVED_GOALS, Result, Study, fit_and_score, mixing

N = 8


def run(draw: int, _: Path) -> Result:
    rng = np.random.default_rng([draw, 1])
    shuffle = rng.permutation(2 * N)
    targets = np.tile(np.eye(N, dtype=bool), (2, 1))[shuffle]
    means = (np.repeat([-1, 1], N) * rng.uniform(1.5, 2.5, 2 * N))[shuffle, None] * targets
    truth = simulate(
        N,
        targets=targets,
        intervened_means=means,
        mechanisms="location_scale",
        mixing=mixing(draw),
        seed=draw,
    )
    pairs = [tuple(np.flatnonzero(column)) for column in targets.T]
    return fit_and_score(truth, "spearman", pairs=pairs, observational=None)


STUDY = Study(run, range(6000, 6005), CURVED_GOALS, slow=True)
