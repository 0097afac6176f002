"""Simulated perturbation screens."""

from typing import Any, Literal

import numpy as np

from pyro_crl import Simulation, simulate

CONTROLS = 4  # further guides, which are known to target nothing
MIXINGS: tuple[Literal["linear", "tanh", "warp"], ...] = ("linear", "tanh", "warp")


def screen(
    draw: int, strengths: tuple[float, float] = (2, 3), n: int = 4, guides: int = 32, **changes: Any
) -> Simulation:
    """By default, four latents in 300 genes, and 32 guides of 300 cells, half of which do nothing.

    The guides on a latent all lower it or all raise it, each by its own number of standard deviations.
    """
    rng = np.random.default_rng([draw, 2])
    working = rng.permutation(np.r_[np.arange(guides // 2) % n, [-1] * (guides - guides // 2)])
    targets = np.r_[[-1] * CONTROLS, working][:, None] == np.arange(n)
    usual = {"n_columns": 300, "rows": 300, "depth": 2000, "escape": 0.3, "batches": 2, "background": 3}
    means = rng.choice([-1, 1], n) * rng.uniform(*strengths, targets.shape)
    arguments: dict[str, Any] = usual | {"mixing": MIXINGS[draw % 3]} | changes
    return simulate(n, targets=targets, intervened_means=means, seed=draw, **arguments)


def weak(draw: int) -> Simulation:
    """Guides so weak that many are in doubt."""
    return screen(draw, (0.2, 0.8))


def large(experiments: int) -> Simulation:
    """Ten latents in 2,000 genes, with 400 cells an experiment."""
    return screen(
        83_000, n=10, guides=experiments - CONTROLS, n_columns=2000, rows=400, batches=1, mixing="linear"
    )
