"""Systems whose measurements are images."""

from dataclasses import replace

import numpy as np

from pyro_crl import Simulation, simulate

SCENES = ("balls", "shape", "photograph")
PIXEL_NOISE = 0.05
SIZES = (500, 2000, 10_000)


def scene_of(draw: int) -> str:
    return SCENES[draw % 3]


def _rendered(draw: int, n: int, rows: int, **changes: object) -> Simulation:
    return simulate(n, rows=rows, scene=scene_of(draw), measurement_noise=PIXEL_NOISE, seed=draw, **changes)  # type: ignore[arg-type]


def usual(draw: int) -> Simulation:
    """Four latents and 2,000 rows, with the three scenes in turn."""
    return _rendered(draw, 4, 2000)


def spare(draw: int) -> Simulation:
    """A fifth attribute varies and is never targeted, one experiment is null, and one is repeated at another dose."""
    weights = np.pad(simulate(4, rows=1, seed=draw).weights, (0, 1))
    targets = np.eye(6, 5, -1)[[0, 1, 2, 0, 3, 4, 1 + draw % 4]]
    rng = np.random.default_rng([draw, 2])
    means = rng.choice([-1, 1], 5) * rng.uniform(1.5, 2.5, targets.shape)
    rows = SIZES[draw // 3 % 3]
    whole = _rendered(draw, 5, rows, weights=weights, targets=targets, intervened_means=means)
    latents = {e: z[:, :4] for e, z in whole.latents.items()}
    return replace(whole, latents=latents, weights=weights[:4, :4], targets=whole.targets[:, :4])


def split(draw: int) -> list[np.ndarray]:
    """One set of 5,000 images, as five environments."""
    return np.split(_rendered(draw, 4, 5000, targets=[[0] * 4]).envs[0], 5)
