"""What a fit is used for: influences, attribution, unseen experiments, effects, and the choice of the next one."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist, pdist

from pyro_crl import Posterior, Simulation, simulate

from ..study import Result
from ..systems.program import System, mixing
from ..systems.screens import CONTROLS, screen
from . import screens
from .calibration import by_environments, claims
from .recovery import score, timed_fit

N, NEW_ROWS, DRAWN_ROWS = 5, 500, 2000  # latents, and rows for ``attribute`` and from ``sample``
MORE = 31  # times the fitted rows are drawn. The rest give the true effects


@dataclass(frozen=True)
class Case:
    truth: Simulation
    influences: np.ndarray
    changed: list[tuple[int, np.ndarray]]  # a latent, and rows in which its mechanism alone is new
    pair: tuple[int, int]  # two experiments
    double: np.ndarray  # rows under both at once


def _case(draw: int) -> Case:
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


def _uses(post: Posterior, case: Case) -> Result:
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
        "energy_sample": _energy_distance(drawn, case.double),
        "energy_added": _energy_distance(added, case.double),
    }


def _energy_distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(2 * cdist(a, b).mean() - pdist(a).mean() - pdist(b).mean())


def effects(draw: int, _: Path) -> Result:
    case = _case(draw)
    post, seconds = timed_fit(case.truth.envs)
    return score(post, case.truth, seconds) | _uses(post, case)


def _first(truth: Simulation, rows: int) -> Simulation:
    envs, batches = ({e: x[:rows] for e, x in each.items()} for each in (truth.envs, truth.batches))
    return replace(truth, envs=envs, batches=batches)


def intervals(draw: int, _: Path) -> Result:
    """How often those of ``effects()`` cover. Draws take a screen of counts and six continuous columns in turn."""
    if draw % 2:
        rows, controls, targets = 500, 1, np.array([-1, 0, 0, 1, 1, -1, -1])[:, None] == np.arange(2)
        means = np.random.default_rng([draw, 2]).uniform(1, 3, targets.shape)
        truth = simulate(
            n_columns=6,
            rows=MORE * rows,
            targets=targets,
            intervened_means=means,
            mixing=mixing(draw // 2),
            seed=draw,
        )
        post, seconds = timed_fit(_first(truth, rows).envs)
        x = np.stack(list(truth.envs.values()))[:, rows:]
        true = (x.mean(1) - x[0].mean(0)) / x[0].std(0)
    else:
        rows, controls = 300, CONTROLS
        truth = screen(
            draw, n=2, guides=12, rows=MORE * rows, n_columns=150, mixing="tanh" if draw % 4 else "linear"
        )
        post, seconds = screens.fit(_first(truth, rows))
        sums = np.stack([x[rows:].sum(0) for x in truth.envs.values()])
        true = np.log2(sums / sums.sum(1, keepdims=True) * sums[:controls].sum() / sums[:controls].sum(0))
    low, high = (post.effects()[end].to_numpy().reshape(true[controls:].shape) for end in ("low", "high"))
    working = truth.targets[controls:].any(1)
    return {
        "counts": post.counts,
        "covered": float(((low <= true[controls:]) & (true[controls:] <= high))[working].mean()),
        "false": float(((low > 0) | (high < 0))[~working].mean()),
        "seconds": seconds,
    }


def _fit(truth: Simulation, further: list[int]) -> tuple[Posterior, Simulation, float]:
    n = len(truth.graph)
    kept = [*range(1 + n), *further]
    own = replace(truth, envs={e: truth.envs[e] for e in kept}, targets=truth.targets[kept])
    post = timed_fit(own.envs, n_latents=n)[0]
    p, true = np.transpose(claims(post, own)["edge_claims"])
    return post, own, float(np.mean((p - true) ** 2))


def next_experiment(truth: Simulation) -> Result:
    """Fit again with a further experiment on each latent. A random choice scores the mean of those fits."""
    n = len(truth.graph)
    post, own, before = _fit(truth, [])
    gains = post.suggest().set_index("latent").gain[post.latent_names].to_numpy()[by_environments(post, own)]
    after = [_fit(truth, [1 + n + j])[2] for j in range(n)]
    scores = {"before": before, "suggested": after[gains.argmax()], "random": float(np.mean(after))}
    return scores | {"gains": gains.tolist(), "after": after}
