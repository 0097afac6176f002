"""Three latents, and four ways to break the assumptions. A wrong graph must not be both confident and unflagged."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_crl import Simulation

from .claims import claims
from .study import Goal, Result, Study, timed_fit, verdict
from .systems import ROWS, System

N = 3
KINDS = ("confounder", "mixing", "soft", "too few")


def kind(draw: int) -> str:
    return KINDS[draw % 20 // 5]


def system(draw: int) -> Simulation:
    base = System.of(N, draw)
    rng, edges, hidden = base.rng, base.weights != 0, np.zeros(N)
    if kind(draw) == "confounder":  # of the two latents that no edge joins
        pair = np.argwhere(np.triu(~edges & ~edges.T, 1))[0]
        hidden[pair] = rng.choice([-1, 1], 2) * rng.uniform(0.5, 1.5, 2)
    if kind(draw) == "soft":  # a shift that keeps the parents
        e = base.add_environment()
        base.means[e, rng.choice(np.flatnonzero(edges.any(0)))] = base.shift()
    z = base.latents(hidden * rng.normal(size=(len(base.cut), ROWS, 1)))
    x = base.mix(z)
    if kind(draw) == "mixing":  # the columns bleed into each other, in one experiment
        e = int(rng.integers(1, N + 1))
        x[e] += (x[e] - x[e].mean(0)) / x[e].std(0) @ rng.normal(0, 0.3, (N, N)) * x[e].std(0)
    return base.simulation(x, z)


def run(draw: int, _: Path) -> Result:
    truth = system(draw)
    post, seconds = timed_fit(truth.envs, n_latents=N - 1 if kind(draw) == "too few" else None)
    return {
        "kind": kind(draw),
        "false_edge": claims(post, truth)["false_edge"],
        **verdict(post),
        "seconds": seconds,
    }


def safe(name: str, table: pd.DataFrame) -> float:
    return float(((table.kind == name) & (~table.ok | (table.false_edge <= 0.9))).sum())


GOALS = [Goal(f"{name}: flagged, or no false edge above 0.9", partial(safe, name), least=4) for name in KINDS]
# The limit of the invariance check was chosen with draws 26,005 to 26,009 in view, so five others stand for them.
STUDY = Study(run, [*range(26_000, 26_005), *range(26_025, 26_030), *range(26_010, 26_020)], GOALS, slow=True)
