"""How well a fit recovers the latents, the graph and the targets."""

import resource
import sys
import time
from typing import Any, Literal

import numpy as np
from scipy.stats import mannwhitneyu

from pyro_crl import Posterior, Simulation, infer, metrics

from ..study import Result
from .baselines import supervised_mcc

Method = Literal["pearson", "spearman"]


def gigabytes() -> float:
    """The most memory that this process has held."""
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def timed_fit(envs: Any, **arguments: Any) -> tuple[Posterior, float]:
    start = time.perf_counter()
    return infer(envs, progress=False, **arguments), time.perf_counter() - start


def auroc(probabilities: np.ndarray, true: np.ndarray) -> float:
    if true.all() or not true.any():
        return np.nan
    return float(
        mannwhitneyu(probabilities[true], probabilities[~true]).statistic / true.sum() / (~true).sum()
    )


def score(post: Posterior, truth: Simulation, seconds: float, method: Method = "pearson") -> Result:
    """Right means that the most probable graph and targets are the true ones, once latents are matched.

    A fit with the wrong number of latents gets the worst of every score.
    """
    n, experiments = (
        len(truth.graph),
        np.flatnonzero(truth.targets.any(1) | (np.arange(len(truth.targets)) > 0)),
    )
    if len(post.latent_names) != n:
        worst = {"right": False, "mcc": 0.0, "shd": n * (n - 1) // 2, "expected_shd": n * (n - 1) / 2}
        worst |= {"links": int(truth.graph.sum()), "found": 0, "false_link": 1.0, "edge_auroc": 0.0}
        return worst | {"false_edge": 1.0, "n_found": False, "targets": 0.0, "seconds": seconds}
    order = metrics.match(post.latents, truth.latents, method=method)
    shd = metrics.shd(post.map_graph, truth.graph, order)
    edges = post.edge_probs[np.ix_(order, order)]
    links, linked, pairs = edges + edges.T, truth.graph | truth.graph.T, ~np.eye(n, dtype=bool)
    targets_right = (post.model.targets[:, 0].numpy()[:, order] == truth.targets).all(1)
    return {
        "right": bool(shd == 0 and targets_right.all()),
        "mcc": metrics.mcc(post.latents, truth.latents, method=method),
        "shd": shd,
        "expected_shd": metrics.expected_shd(post, truth.graph, order),
        "false_edge": float(edges[~truth.graph].max()),
        "links": int(truth.graph.sum()),
        "found": int((links[truth.graph] > 0.9).sum()),
        "false_link": float(links[~linked].max()),
        "edge_auroc": auroc(edges[pairs], truth.graph[pairs]),
        "n_found": True,
        "targets": float(targets_right[experiments].mean()),
        "seconds": seconds,
    }


def verdict(post: Posterior) -> Result:
    failed = dict.fromkeys(finding.check for finding in post.check().findings if finding.failed)
    return {
        "mechanisms": post.mechanisms,
        "ok": post.check().ok,
        "targets_ok": post.check().targets_ok,
        "failed": ", ".join(failed),
    }


def fit_and_score(truth: Simulation, method: Method = "pearson", **arguments: Any) -> Result:
    post, seconds = timed_fit(truth.envs, **arguments)
    return score(post, truth, seconds, method) | verdict(post) | {"gigabytes": gigabytes()}


def by_ranks(truth: Simulation) -> Result:
    """A latent whose mechanism is not linear is defined only up to a monotone map."""
    return fit_and_score(truth, "spearman")


def with_pairs(truth: Simulation) -> Result:
    pairs = [tuple(np.flatnonzero(column)) for column in truth.targets.T]
    return fit_and_score(truth, "spearman", pairs=pairs, observational=None)


def against_supervision(truth: Simulation) -> Result:
    post, seconds = timed_fit(truth.envs)
    result = score(post, truth, seconds)
    own = metrics.mcc(post.latents[0], truth.latents[0]) if result["n_found"] else 0.0
    return result | {"mcc_observational": own, "supervised": supervised_mcc(truth), "noise": post.noise}
