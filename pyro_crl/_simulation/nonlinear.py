"""Latents from mechanisms that are not of the library's own form, so that simulations don't flatter it."""

from collections.abc import Callable
from graphlib import TopologicalSorter

import numpy as np

UNITS = 6  # tanh functions in a random curve
RANGE = np.linspace(-3.5, 3.5, 71)  # a parent's usual values, over which a curve is standardised

# Each has mean 0 and variance 1.
NOISES: dict[str, Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: (rng.gumbel(size=shape) - np.euler_gamma) * 6**0.5 / np.pi,
    "bimodal": lambda rng, shape: 0.9 * rng.choice([-1, 1], shape) + rng.normal(0, 0.19**0.5, shape),
}


def sample_latents(
    weights: np.ndarray,
    scales: np.ndarray,
    targets: np.ndarray,
    means: np.ndarray,
    spreads: np.ndarray,
    noise: np.ndarray,
    curved: bool,
    rng: np.random.Generator,
    kept: np.ndarray | None = None,
    reached: np.ndarray | bool = True,
) -> np.ndarray:
    """Turn (environments, rows, n) noise terms into latents, causes first.

    A target's parents keep the (environments, n) share ``kept`` of their effect. Only the rows ``reached`` change.
    """
    latents = np.zeros_like(noise)
    parents = {j: np.flatnonzero(column).tolist() for j, column in enumerate(weights.T)}
    for j in TopologicalSorter(parents).static_order():
        causes, scale = latents[..., parents[j]], scales[j]
        if curved and parents[j]:
            direction = rng.normal(size=len(parents[j]))
            scale = scale * np.exp(0.6 * np.tanh(_curve(causes @ direction / np.linalg.norm(direction), rng)))
            causes = np.stack([_curve(latents[..., i], rng) for i in parents[j]], -1)
        effect = causes @ weights[parents[j], j]
        usual = effect + scale * noise[..., j]
        changed = means[:, j, None] + spreads[:, j, None] * noise[..., j]
        changed = changed if kept is None else changed + kept[:, j, None] * effect
        latents[..., j] = np.where(targets[:, j, None] & reached, changed, usual)
    return latents


def _curve(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random sum of sigmoids, often not monotone, with mean 0 and variance 1 on a standard normal."""
    slopes, centres, heights = (
        rng.uniform(0.5, 2, UNITS),
        rng.uniform(-2.5, 2.5, UNITS),
        rng.normal(size=UNITS),
    )
    y, typical = (np.tanh(slopes * (values[..., None] - centres)) @ heights for values in (x, RANGE))
    density = np.exp(-(RANGE**2) / 2)
    mean = np.average(typical, weights=density)
    return (y - mean) / np.average((typical - mean) ** 2, weights=density) ** 0.5
