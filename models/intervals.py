"""How often the 90% intervals of ``effects()`` cover. Draws take a screen of counts and six continuous columns in turn.

The true effects are those of the same system, in thirty times as many further rows.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pyro_crl import Simulation, simulate

from . import screen
from .study import Goal, Result, Study, mixing, timed_fit

MORE = 31


def _first(truth: Simulation, rows: int) -> Simulation:
    envs, batches = ({e: x[:rows] for e, x in each.items()} for each in (truth.envs, truth.batches))
    return replace(truth, envs=envs, batches=batches)


def run(draw: int, _: Path) -> Result:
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
        rows, controls = 300, screen.CONTROLS
        truth = screen.system(
            draw, n=2, guides=12, rows=MORE * rows, n_columns=150, mixing="tanh" if draw % 4 else "linear"
        )
        post, seconds = screen.fit(_first(truth, rows))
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


GOALS = [
    Goal("share of effects covered, counts", lambda t: t.covered[t.counts].mean(), least=0.85, most=0.95),
    Goal(
        "share of effects covered, continuous", lambda t: t.covered[~t.counts].mean(), least=0.85, most=0.95
    ),
    Goal("share of null effects that exclude 0", lambda t: t["false"].mean(), most=0.02),
]
STUDY = Study(run, range(84_000, 84_016), GOALS, slow=True)
