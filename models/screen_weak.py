"""The simulated screen with guides so weak that many are in doubt, beside a clustering of their mean shifts."""

from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment

from pyro_crl import Simulation

from .claims import calibration_error, claims, pooled
from .screen import CONTROLS, fit, placed, system
from .study import Goal, Result, Study, verdict
from .supervised import log_normalised

STRENGTHS = (0.2, 0.8)


def placed_by_clustering(truth: Simulation) -> float:
    """By average linkage of the shifts' correlations, cut where the truth says is best.

    A guide that is alone in its cluster has no target, and nor has one in a cluster that is matched to no latent.
    """
    x, n = log_normalised(np.stack(list(truth.envs.values()))), len(truth.graph)
    batches = np.stack(list(truth.batches.values()))
    for batch in np.unique(batches):
        x[batches == batch] -= x[batches == batch].mean(0)
    controls = x[:CONTROLS].reshape(-1, x.shape[-1])
    shifts = (x[CONTROLS:].mean(1) - controls.mean(0)) / controls.std(0).clip(min=1e-6)
    tree, targets, best = linkage(shifts, "average", "correlation"), truth.targets[CONTROLS:], 0.0
    for count in range(n, len(shifts)):
        members = fcluster(tree, count, "maxclust")[:, None] == np.arange(1, count + 1)
        members &= members.sum(0) > 1
        gains = (targets.astype(int) - ~targets.any(1, keepdims=True)).T @ members
        found = members[:, linear_sum_assignment(gains, maximize=True)[1]]
        best = max(best, float((found == targets).all(1).mean()))
    return best


def run(draw: int, _: Path) -> Result:
    truth = system(draw, STRENGTHS)
    post, seconds = fit(truth)
    found = {"n": len(post.latent_names), "placed": placed(post, truth), "seconds": seconds}
    return found | {"clustering": placed_by_clustering(truth)} | claims(post, truth) | verdict(post)


GOALS = [
    Goal("calibration error of targets", lambda t: calibration_error(pooled(t, "target_claims")), most=0.05),
    Goal("share placed, beyond clustering's", lambda t: (t.placed - t.clustering).mean(), least=1e-9),
]
STUDY = Study(run, range(81_000, 81_005), GOALS, slow=True)
