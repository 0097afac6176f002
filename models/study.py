"""What a study is, and how one fit is scored against the truth."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyro_crl import Posterior, Simulation, infer, metrics

Result = dict[str, Any]
Method = Literal["pearson", "spearman"]


@dataclass(frozen=True)
class Goal:
    """A figure over all draws, and the range that it should lie in."""

    name: str
    measure: Callable[[pd.DataFrame], float]
    least: float = -np.inf
    most: float = np.inf


@dataclass(frozen=True)
class Study:
    """``run(draw, folder)`` fits one draw. ``data`` is the study's folder within ``PYRO_CRL_DATA``, if any."""

    run: Callable[[int, Path], Result]
    draws: Sequence[int]
    goals: Sequence[Goal] = ()
    data: str | None = None
    report: Callable[[pd.DataFrame, Path], None] | None = None
    slow: bool = False  # ``regress`` leaves it out, to stay within half an hour


def right(least: int) -> Goal:
    return Goal("right", lambda table: table.right.sum(), least=least)


def median_mcc(least: float) -> Goal:
    return Goal("median MCC", lambda table: table.mcc.median(), least=least)


def median_shd(most: int) -> Goal:
    return Goal("median SHD", lambda table: table.shd.median(), most=most)


def right_targets(least: float) -> Goal:
    return Goal(
        "share of experiments with the right targets", lambda table: table.targets.mean(), least=least
    )


def median_seconds(most: float) -> Goal:
    return Goal("median seconds", lambda table: table.seconds.median(), most=most)


def n_found(least: int) -> Goal:
    return Goal("draws with n found", lambda table: table.n_found.sum(), least=least)


def false_edges(most: float) -> Goal:
    return Goal("most probable false edge", lambda table: table.false_edge.max(), most=most)


def peak_gigabytes(most: float) -> Goal:
    return Goal("peak gigabytes", lambda table: table.gigabytes.max(), most=most)


NO_FALSE_LINK = Goal("most probable false link", lambda table: table.false_link.max(), most=0.9)
# For five draws of a kind of experiment or of mechanism.
CURVED_GOALS = [
    right(4),
    median_mcc(0.97),
    Goal("share of true links above 0.9", lambda table: table.found.sum() / table.links.sum(), least=0.85),
    NO_FALSE_LINK,
]


def gigabytes() -> float:
    """The most memory that this process has held."""
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def timed_fit(envs: Any, **arguments: Any) -> tuple[Posterior, float]:
    start = time.perf_counter()
    return infer(envs, progress=False, **arguments), time.perf_counter() - start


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
        worst |= {"links": int(truth.graph.sum()), "found": 0, "false_link": 1.0}
        return worst | {"false_edge": 1.0, "n_found": False, "targets": 0.0, "seconds": seconds}
    order = metrics.match(post.latents, truth.latents, method=method)
    shd = metrics.shd(post.map_graph, truth.graph, order)
    edges = post.edge_probs[np.ix_(order, order)]
    links, linked = edges + edges.T, truth.graph | truth.graph.T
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
        "n_found": True,
        "targets": float(targets_right[experiments].mean()),
        "seconds": seconds,
    }


def fit_and_score(truth: Simulation, method: Method = "pearson", **arguments: Any) -> Result:
    post, seconds = timed_fit(truth.envs, **arguments)
    return score(post, truth, seconds, method) | verdict(post)


def verdict(post: Posterior) -> Result:
    failed = dict.fromkeys(finding.check for finding in post.check().findings if finding.failed)
    return {
        "mechanisms": post.mechanisms,
        "ok": post.check().ok,
        "targets_ok": post.check().targets_ok,
        "failed": ", ".join(failed),
    }


def mixing(draw: int) -> Literal["tanh", "warp"]:
    """Simulated studies take the two families in turn."""
    return "warp" if draw % 2 else "tanh"


def published(path: Path) -> Simulation:
    """A benchmark file. It gives no weights, so each edge has the weight 1."""
    with np.load(path) as file:
        return Simulation(
            dict(enumerate(file["x"])), dict(enumerate(file["z"])), file["adjacency"], file["targets"]
        )
