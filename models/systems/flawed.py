"""Systems with the flaws of measured data, and systems that break the model's assumptions."""

from dataclasses import replace

import numpy as np

from pyro_crl import Simulation

from .program import ROWS, System

FLAWS = ("15% noise", "30% noise", "offsets", "heavy tails", "outliers")
VIOLATIONS = ("confounder", "mixing", "soft", "too few")


def flaw(draw: int) -> str:
    return FLAWS[draw % 5]


def has_edge(draw: int) -> bool:
    """Each flaw meets each mixing, with an edge and without."""
    return draw // 5 % 4 in (1, 2)


def imperfect(draw: int) -> Simulation:
    """Two latents in two columns, with one flaw. Half of the draws have a strong edge, and half none."""
    base = System.of(2, draw)
    base = replace(base, weights=base.weights * has_edge(draw))
    rng, heavy = base.rng, flaw(draw) == "heavy tails"
    z = base.latents(noise=rng.standard_t(3, (3, ROWS, 2)) / 3**0.5) if heavy else base.latents()
    x = base.mix(z)
    errors = {
        "15% noise": 0.15 * rng.normal(size=x.shape),
        "30% noise": 0.3 * rng.normal(size=x.shape),
        "offsets": 0.1 * rng.normal(size=(3, 1, 2)),
        "outliers": 3 * rng.normal(size=x.shape) * (rng.random((3, ROWS, 1)) < 0.01),
    }
    return base.simulation(x + x.std((0, 1)) * errors.get(flaw(draw), 0), z)


def confounded_pair(draw: int) -> tuple[System, np.ndarray]:
    """Two or three latents, and the places of two that no edge joins."""
    base = System.of(2 + draw // 2 % 2, draw)
    base = replace(base, weights=base.weights * (len(base.weights) > 2))
    edges = base.weights != 0
    return base, np.argwhere(np.triu(~edges & ~edges.T, 1))[0]


def common_cause(draw: int) -> Simulation:
    """A hidden cause acts on that pair."""
    base, pair = confounded_pair(draw)
    hidden = np.zeros(len(base.weights))
    hidden[pair] = base.rng.choice([-1, 1], 2) * base.rng.uniform(0.5, 1.5, 2)
    z = base.latents(confounding=hidden)
    return base.simulation(base.mix(z), z)


def violation(draw: int) -> str:
    return VIOLATIONS[draw % 20 // 5]


def misspecified(draw: int) -> Simulation:
    """Three latents, with one violation. Under "too few" the data are sound, and the fit is told of two."""
    n = 3
    base = System.of(n, draw)
    rng, edges, hidden = base.rng, base.weights != 0, np.zeros(n)
    if violation(draw) == "confounder":  # of the two latents that no edge joins
        pair = np.argwhere(np.triu(~edges & ~edges.T, 1))[0]
        hidden[pair] = rng.choice([-1, 1], 2) * rng.uniform(0.5, 1.5, 2)
    if violation(draw) == "soft":  # a shift that keeps the parents
        e = base.add_environment()
        base.means[e, rng.choice(np.flatnonzero(edges.any(0)))] = base.shift()
    z = base.latents(confounding=hidden)
    x = base.mix(z)
    if violation(draw) == "mixing":  # the columns bleed into each other, in one experiment
        e = int(rng.integers(1, n + 1))
        x[e] += (x[e] - x[e].mean(0)) / x[e].std(0) @ rng.normal(0, 0.3, (n, n)) * x[e].std(0)
    return base.simulation(x, z)
