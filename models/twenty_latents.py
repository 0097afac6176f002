"""Twenty latents with linear mechanisms, the most for which the model has all its parts."""

from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

from pyro_crl import metrics, simulate

from .study import (
    Goal,
    Result,
    Study,
    gigabytes,
    median_mcc,
    median_seconds,
    mixing,
    peak_gigabytes,
    score,
    timed_fit,
)

N = 20


def run(draw: int, _: Path) -> Result:
    truth = simulate(N, mixing=mixing(draw), seed=draw)
    post, seconds = timed_fit(truth.envs)
    result = score(post, truth, seconds) | {
        "mechanisms": post.mechanisms,
        "gigabytes": gigabytes(),
        "auroc": 0.0,
    }
    if result["n_found"]:
        order = metrics.match(post.latents, truth.latents)
        edges = post.edge_probs[np.ix_(order, order)]
        present, absent = edges[truth.graph], edges[~truth.graph & ~np.eye(N, dtype=bool)]
        result["auroc"] = mannwhitneyu(present, absent).statistic / (len(present) * len(absent))
    return result


GOALS = [
    median_mcc(0.95),
    Goal("median edge AUROC", lambda table: table.auroc.median(), least=0.95),
    median_seconds(900),
    peak_gigabytes(4),
]
STUDY = Study(run, range(10_000, 10_003), GOALS, slow=True)
