"""Whether to follow ``suggest()``. Three latents with weak edges are fitted again with a further experiment on each.

A random choice scores the mean of those three fits.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_crl import Posterior, Simulation, simulate

from .claims import by_environments, claims
from .study import Goal, Result, Study, mixing, timed_fit

N, ROWS = 3, 500


def system(draw: int) -> Simulation:
    """Environment 1 + N + j is the further experiment on latent j."""
    rng = np.random.default_rng([draw, 1])
    weights = np.triu(
        rng.choice([-1, 1], (N, N)) * rng.uniform(0.2, 0.6, (N, N)) * (rng.random((N, N)) < 0.5), 1
    )
    targets = np.vstack([np.zeros(N), np.eye(N), np.eye(N)])
    means = rng.choice([-1, 1], targets.shape) * rng.uniform(1.5, 2.5, targets.shape)
    return simulate(
        N, rows=ROWS, weights=weights, targets=targets, intervened_means=means, mixing=mixing(draw), seed=draw
    )


def _fit(truth: Simulation, further: list[int]) -> tuple[Posterior, Simulation, float]:
    kept = [*range(1 + N), *further]
    own = replace(truth, envs={e: truth.envs[e] for e in kept}, targets=truth.targets[kept])
    post = timed_fit(own.envs, n_latents=N)[0]
    p, true = np.transpose(claims(post, own)["edge_claims"])
    return post, own, float(np.mean((p - true) ** 2))


def run(draw: int, _: Path) -> Result:
    truth = system(draw)
    post, own, before = _fit(truth, [])
    gains = post.suggest().set_index("latent").gain[post.latent_names].to_numpy()[by_environments(post, own)]
    after = [_fit(truth, [1 + N + j])[2] for j in range(N)]
    scores = {"before": before, "suggested": after[gains.argmax()], "random": float(np.mean(after))}
    return scores | {"gains": gains.tolist(), "after": after}


def _advantage(table: pd.DataFrame) -> float:
    gains = table.random - table.suggested
    return float(gains.mean() / gains.sem())


GOALS = [Goal("Brier score below a random choice's, in standard errors", _advantage, least=2)]
STUDY = Study(run, range(85_000, 85_030), GOALS, slow=True)
