"""One observational data set, split at random into "environments". There is nothing to find."""

from pathlib import Path

import numpy as np

from pyro_crl import simulate

from .calibration import size
from .study import Goal, Result, Study, false_edges, mixing, timed_fit, verdict


def environments(draw: int) -> list[np.ndarray]:
    """The rows are independent, so any split is a random one. Some draws have more columns, and some noise too."""
    n, kind = size(draw), draw % 5
    truth = simulate(
        n,
        n_columns=n if kind < 3 else 10,
        measurement_noise=0.3 * (kind == 4),
        mixing=mixing(draw),
        seed=draw,
    )
    return np.array_split(truth.envs[0], n + 1)


def run(draw: int, _: Path) -> Result:
    post, seconds = timed_fit(environments(draw))
    found = {"latents": len(post.latent_names), "false_edge": float(post.edge_probs.max(initial=0))}
    return found | verdict(post) | {"seconds": seconds}


GOALS = [false_edges(0.9), Goal("draws with a latent", lambda table: table.latents.gt(0).sum(), most=0)]
STUDY = Study(run, range(24_000, 24_010), GOALS, slow=True)
