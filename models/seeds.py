"""One data set with weak edges, fitted with five seeds: how much of a link's probability is chance?"""

from pathlib import Path

import numpy as np
import pandas as pd

from pyro_crl import simulate

from .claims import by_environments
from .study import Goal, Result, Study, timed_fit

WEIGHTS = np.array([[0, 0.15, 0], [0, 0, -0.3], [0, 0, 0]])


def run(draw: int, _: Path) -> Result:
    truth = simulate(3, rows=1000, weights=WEIGHTS, seed=17_000)
    post, seconds = timed_fit(truth.envs, seed=draw)
    order = by_environments(post, truth)
    links = (post.edge_probs + post.edge_probs.T)[np.ix_(order, order)]
    return {f"link {i}{j}": float(links[i, j]) for i, j in ((0, 1), (1, 2), (0, 2))} | {"seconds": seconds}


def widest_range(table: pd.DataFrame) -> float:
    return float(np.ptp(table.filter(like="link").to_numpy(), axis=0).max())


STUDY = Study(
    run, range(5), [Goal("widest range of a link's probability", widest_range, most=0.3)], slow=True
)
