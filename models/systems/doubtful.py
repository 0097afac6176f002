"""Systems with weak edges and few rows, whose graph the data leave in doubt."""

from typing import Any

import numpy as np

from pyro_crl import Simulation, simulate

from .clean import size, usual


def small(draw: int, **changes: Any) -> Simulation:
    """Two or three latents and 200 to 2,000 rows. Half of the weights are from N(0, 0.2²), and half from N(0, 1)."""
    rng, n = np.random.default_rng([draw, 1]), size(draw)
    rows = round(200 * 10 ** rng.uniform())
    weights = np.triu(rng.normal(0, rng.choice([0.2, 1], (n, n))) * (rng.random((n, n)) < 0.5), 1)
    given: dict[str, Any] = {"rows": rows, "weights": weights, "intervened_means": rng.choice([-2, 2], n)}
    return usual(draw, n, **given | changes)


def spare(draw: int) -> Simulation:
    """The same, with two spare experiments and two that changed nothing."""
    rng, n = np.random.default_rng([draw, 2]), size(draw)
    hit = [n, *rng.permutation([*range(n), *rng.integers(n, size=2), n, n])]
    targets = np.eye(n + 1, n, dtype=bool)[hit]
    return small(draw, targets=targets, intervened_means=rng.choice([-2, 2], targets.shape))


def large(draw: int, n: int) -> Simulation:
    """Such weights on n edges among n latents, with 2,000 rows."""
    rng = np.random.default_rng([draw, 1])
    weights = simulate(n, rows=2, seed=draw).graph * rng.normal(0, rng.choice([0.2, 1], (n, n)))
    means = rng.choice([-2, 2], n)
    return usual(draw, n, rows=2000, weights=weights, intervened_means=means)


def chain() -> Simulation:
    """One data set of three latents, two weak edges and 1,000 rows."""
    return simulate(3, rows=1000, weights=np.diag([0.15, -0.3], 1), seed=17_000)


def with_further_experiments(draw: int) -> Simulation:
    """Three latents and 500 rows. Environment 4 + j is a second experiment on latent j."""
    rng, shape = np.random.default_rng([draw, 1]), (3, 3)
    weights = np.triu(
        rng.choice([-1, 1], shape) * rng.uniform(0.2, 0.6, shape) * (rng.random(shape) < 0.5), 1
    )
    targets = np.vstack([np.zeros(3), np.eye(3), np.eye(3)])
    means = rng.choice([-1, 1], targets.shape) * rng.uniform(1.5, 2.5, targets.shape)
    return usual(draw, 3, rows=500, weights=weights, targets=targets, intervened_means=means)
