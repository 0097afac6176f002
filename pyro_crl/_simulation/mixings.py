"""Random invertible maps from (environments, rows, n) latents to d columns."""

import math
from collections.abc import Callable

import numpy as np


def _rotate(x: np.ndarray, d: int, rng: np.random.Generator) -> np.ndarray:
    """Turn the rows at random, into d dimensions, and give each column unit variance."""
    q, r = np.linalg.qr(rng.normal(size=(d, x.shape[-1])))
    x = x @ (q * np.sign(np.diag(r))).T
    return (x - x.mean((0, 1))) / x.std((0, 1))


def _leaky_tanh(x: np.ndarray) -> np.ndarray:
    return np.tanh(x) + 0.1 * x


def _tanh(x: np.ndarray, d: int, rng: np.random.Generator) -> np.ndarray:
    for _ in range(3):
        x = _leaky_tanh(1.3 * _rotate(x, d, rng) + rng.normal(0, 0.5, d))
    return x


def _warp(x: np.ndarray, d: int, rng: np.random.Generator) -> np.ndarray:
    """Euler steps along a sum of waves. Each step is a contraction plus the identity, so it is invertible."""
    x = _rotate(x, d, rng)
    waves = min(8 * d, 400)
    frequencies = rng.normal(0, 1 / math.sqrt(d), (d, waves))
    phases = rng.uniform(0, 2 * math.pi, waves)
    directions = rng.normal(0, 0.7 / math.sqrt(waves / 8), (waves, d))
    steps = math.ceil(2 * np.linalg.norm(frequencies, 2) * np.linalg.norm(directions, 2))
    for _ in range(steps):
        x = x + np.sin(x @ frequencies + phases) @ directions / steps
    return x


def _paper(x: np.ndarray, d: int, rng: np.random.Generator) -> np.ndarray:
    for _ in range(3):
        matrix = rng.uniform(size=(d, d))
        while abs(np.linalg.det(matrix)) < 0.1:
            matrix = rng.uniform(size=(d, d))
        x = _leaky_tanh(x @ matrix.T)
    return x


MIXINGS: dict[str, Callable[[np.ndarray, int, np.random.Generator], np.ndarray]] = {
    "linear": _rotate,
    "tanh": _tanh,
    "warp": _warp,
    "paper": _paper,
}
