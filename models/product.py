"""Three latents, of which one is the product of the other two, plus noise."""

from pathlib import Path

import numpy as np

from pyro_crl import Simulation

from .study import CURVED_GOALS, Result, Study, fit_and_score
from .systems import System


def system(draw: int) -> Simulation:
    found = System.of(3, draw)
    found.weights = np.zeros((3, 3))
    latents, weight = found.latents(), found.rng.choice([-1, 1]) * found.rng.uniform(0.5, 1.5)
    latents[..., 2] += weight * latents[..., 0] * latents[..., 1] * ~found.cut[:, 2:]
    found.weights[:2, 2] = weight
    return found.simulation(found.mix(latents), latents)


def run(draw: int, _: Path) -> Result:
    return fit_and_score(system(draw), "spearman")


STUDY = Study(run, range(15_000, 15_005), CURVED_GOALS, slow=True)
