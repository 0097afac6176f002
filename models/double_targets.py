"""Four latents, with an intervention on each and three that hit two at once."""

from itertools import combinations
from pathlib import Path

import numpy as np

from pyro_crl import simulate

from .study import CURVED_GOALS, Result, Study, fit_and_score, mixing, right, right_targets


def run(draw: int, _: Path) -> Result:
    rng = np.random.default_rng([draw, 1])
    singles = np.eye(4, dtype=bool)
    doubles = singles[rng.choice(list(combinations(range(4), 2)), 3, replace=False)].any(1)
    targets = np.vstack([np.zeros(4, bool), rng.permutation(np.vstack([singles, doubles]))])
    means = rng.choice([-1, 1], targets.shape) * rng.uniform(1.5, 2.5, targets.shape)
    return fit_and_score(
        simulate(4, targets=targets, intervened_means=means, mixing=mixing(draw), seed=draw), max_targets=2
    )


STUDY = Study(run, range(8000, 8012), [right(10), *CURVED_GOALS[1:], right_targets(0.9)])
