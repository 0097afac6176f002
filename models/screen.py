"""A simulated screen: four latents in 300 genes, and 32 guides of 300 cells, half of which do nothing."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.stats import mannwhitneyu

from pyro_crl import Posterior, Simulation, metrics, simulate

from .claims import by_environments, claims
from .study import Goal, Result, Study, false_edges, n_found, score, timed_fit, verdict
from .supervised import supervised_mcc_of_counts

CONTROLS = 4  # further guides, which are known to target nothing
MIXINGS: tuple[Literal["linear", "tanh", "warp"], ...] = ("linear", "tanh", "warp")


def system(
    draw: int, strengths: tuple[float, float] = (2, 3), n: int = 4, guides: int = 32, **changes: Any
) -> Simulation:
    """The guides on a latent all lower it or all raise it, each by its own number of standard deviations."""
    rng = np.random.default_rng([draw, 2])
    working = rng.permutation(np.r_[np.arange(guides // 2) % n, [-1] * (guides - guides // 2)])
    targets = np.r_[[-1] * CONTROLS, working][:, None] == np.arange(n)
    usual = {"n_columns": 300, "rows": 300, "depth": 2000, "escape": 0.3, "batches": 2, "background": 3}
    means = rng.choice([-1, 1], n) * rng.uniform(*strengths, targets.shape)
    arguments: dict[str, Any] = usual | {"mixing": MIXINGS[draw % 3]} | changes
    return simulate(n, targets=targets, intervened_means=means, seed=draw, **arguments)


def fit(truth: Simulation, **arguments: Any) -> tuple[Posterior, float]:
    return timed_fit(
        truth.to_frame(),
        env_column="environment",
        observational=list(range(CONTROLS)),
        covariates=["batch"],
        **arguments,
    )


def placed(post: Posterior, truth: Simulation) -> float:
    """The share of the guides whose most probable target, or none, is the true one."""
    order = by_environments(post, truth)
    found, true = (
        np.pad(x[CONTROLS:], ((0, 0), (0, len(order) - x.shape[1])))
        for x in (post.model.targets[:, 0, : len(post.latent_names)].numpy(), truth.targets)
    )
    return float((found[:, order] == true).all(1).mean())


def auroc(post: Posterior, truth: Simulation) -> float:
    """Of telling perturbed cells from those that escaped, among the cells of working guides."""
    working = np.flatnonzero(truth.targets.any(1)).tolist()
    p, true = (np.concatenate([each[e] for e in working]) for each in (post.perturbed, truth.perturbed))
    return float(mannwhitneyu(p[true], p[~true]).statistic / true.sum() / (~true).sum())


def run(draw: int, _: Path) -> Result:
    truth = system(draw)
    post, seconds = fit(truth)
    result = score(post, truth, seconds) | verdict(post)
    order = metrics.match(post.latents, truth.latents) if result["n_found"] else None
    edges = np.zeros(1) if order is None else post.edge_probs[np.ix_(order, order)][truth.graph]
    return result | {
        "supervised": supervised_mcc_of_counts(truth),
        "placed": placed(post, truth),
        "auroc": auroc(post, truth),
        "edges_found": int((edges > 0.9).sum()),
        "target_claims": claims(post, truth)["target_claims"],
    }


GOALS = [
    n_found(10),
    Goal("median MCC short of supervision", lambda t: (t.supervised - t.mcc).median(), most=0.04),
    Goal("share of guides placed", lambda t: t.placed.mean(), least=0.95),
    Goal("mean AUROC of perturbed cells", lambda t: t.auroc.mean(), least=0.9),
    Goal("share of edges above 0.9", lambda t: t.edges_found.sum() / t.links.sum(), least=2 / 3),
    false_edges(0.8),
]
STUDY = Study(run, range(80_000, 80_010), GOALS)
