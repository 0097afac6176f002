"""What a fit of five latents is used for: influences, the cause of a new change, and an unseen double intervention."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist, pdist

from pyro_crl import Posterior, Simulation

from .claims import by_environments
from .study import Goal, Result, Study, score, timed_fit
from .systems import System

N = 5
NEW_ROWS, DRAWN_ROWS = 500, 2000


@dataclass(frozen=True)
class Case:
    truth: Simulation
    influences: np.ndarray
    changed: list[tuple[int, np.ndarray]]  # a latent, and rows in which its mechanism alone is new
    pair: tuple[int, int]  # two experiments
    double: np.ndarray  # rows under both at once


def system(draw: int) -> Case:
    base = System.of(N, draw)
    rng, roots = base.rng, base.rng.choice(N, 2, replace=False)
    for root, perfect in zip(roots, (True, False), strict=True):  # the second keeps the parents
        e = base.add_environment()
        base.cut[e, root], base.means[e, root] = perfect, base.shift()
    first, second = rng.choice(np.arange(1, N + 1), 2, replace=False).tolist()
    e = base.add_environment()
    base.cut[e], base.means[e] = base.cut[first] | base.cut[second], base.means[first] + base.means[second]

    z = base.latents()
    x = base.mix(z)
    variances = base.scales[0] ** 2 @ np.linalg.inv(np.eye(N) - base.weights) ** 2
    influences = np.log1p(base.weights**2 * variances[:, None] / base.scales[0] ** 2) / 2
    changed = list(zip(roots, x[N + 1 : -1, :NEW_ROWS], strict=True))
    return Case(
        base.simulation(x[: N + 1], z[: N + 1]), influences, changed, (first, second), x[-1, :DRAWN_ROWS]
    )


def uses(post: Posterior, case: Case) -> Result:
    truth, order = case.truth, by_environments(post, case.truth)
    names = [post.latent_names[i] for i in order]
    table = post.influence().set_index(["cause", "effect"])
    edges = [
        [case.influences[i, j], *table.loc[(names[i], names[j]), ["mean", "low", "high"]]]
        for i, j in np.argwhere(truth.graph)
    ]
    drawn = post.sample(DRAWN_ROWS, do={names[truth.targets[e].argmax()]: e for e in case.pair}, seed=0)[0]
    control = truth.envs[0]
    added = control[:DRAWN_ROWS] + sum(truth.envs[e].mean(0) - control.mean(0) for e in case.pair)
    return {
        "influences": edges,
        "attributed": sum(bool(post.attribute(x).idxmax() == names[root]) for root, x in case.changed),
        "energy_sample": energy_distance(drawn, case.double),
        "energy_added": energy_distance(added, case.double),
    }


def energy_distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(2 * cdist(a, b).mean() - pdist(a).mean() - pdist(b).mean())


def run(draw: int, _: Path) -> Result:
    case = system(draw)
    post, seconds = timed_fit(case.truth.envs)
    return score(post, case.truth, seconds) | uses(post, case)


def _edges(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(table.influences.sum(), columns=["true", "estimate", "low", "high"])


GOALS = [
    Goal(
        "median error of an influence",
        lambda t: _edges(t).eval("abs(estimate / true - 1)").median(),
        most=0.1,
    ),
    Goal("share of intervals that cover", lambda t: _edges(t).eval("low <= true <= high").mean(), least=0.8),
    Goal("changes attributed rightly", lambda t: t.attributed.sum(), least=18),
    Goal(
        "draws where sample beats added shifts", lambda t: (t.energy_sample < t.energy_added).sum(), least=10
    ),
]
STUDY = Study(run, range(28_000, 28_010), GOALS, slow=True)
