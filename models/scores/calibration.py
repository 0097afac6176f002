"""Probabilities beside the truth, and how well they are calibrated."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment

from pyro_crl import Posterior, Simulation

from ..study import Result
from .recovery import score, timed_fit, verdict

BINS = 10
SURE = 0.95


def by_environments(post: Posterior, truth: Simulation) -> np.ndarray:
    """For each true latent, the index of the inferred one that its environments target.

    If their numbers differ, the fewer are padded with latents that have no edge and no environment.
    """
    size = max(len(truth.graph), len(post.latent_names))
    return linear_sum_assignment(_square(truth.targets.T @ post.target_probs, size), maximize=True)[1]


def target_claims(targets: np.ndarray) -> np.ndarray:
    """The probabilities that each environment acts, and that each two share a latent."""
    targets = targets.astype(float)
    shared = (targets @ targets.T)[np.triu_indices(len(targets), 1)]
    return np.concatenate([targets.sum(1), shared]).clip(max=1)


def claims(post: Posterior, truth: Simulation) -> Result:
    """[probability, truth] of each ordered pair of latents, and of each experiment's targeting each latent."""
    order = by_environments(post, truth)
    size, pairs = len(order), ~np.eye(len(order), dtype=bool)
    edges = _square(post.edge_probs, size)[np.ix_(order, order)][pairs], _square(truth.graph, size)[pairs]
    inferred, true = (
        np.pad(x[1:], ((0, 0), (0, size - x.shape[1]))) for x in (post.target_probs, truth.targets)
    )
    return {
        "edge_claims": np.column_stack(edges).tolist(),
        "target_claims": np.column_stack([inferred[:, order].ravel(), true.ravel()]).tolist(),
        "false_edge": float(edges[0][~edges[1]].max(initial=0)),
    }


def fit_and_claim(truth: Simulation) -> Result:
    post, seconds = timed_fit(truth.envs)
    return score(post, truth, seconds) | claims(post, truth) | verdict(post)


def _square(matrix: np.ndarray, size: int) -> np.ndarray:
    return np.pad(matrix, [(0, size - side) for side in matrix.shape])


def pooled(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return pd.DataFrame(
        np.concatenate([rows for name in columns for rows in table[name]]), columns=["p", "true"]
    )


def reliability(found: pd.DataFrame) -> pd.DataFrame:
    """For each tenth of the probabilities: their mean, the share that are true, and their number."""
    bins = found.groupby((found.p * BINS).astype(int).clip(upper=BINS - 1).rename("bin"))
    return bins.mean().assign(count=bins.size())


def calibration_error(found: pd.DataFrame) -> float:
    bins = reliability(found)
    return float(np.average((bins.p - bins.true).abs(), weights=bins["count"]))


def brier_score(table: pd.DataFrame) -> float:
    found = pooled(table, "edge_claims")
    return float(((found.p - found.true) ** 2).mean())


def report(table: pd.DataFrame, folder: Path) -> None:
    for kind in ("target", "edge"):
        found = pooled(table, f"{kind}_claims")
        bins = reliability(found)
        print(
            f"\n{kind}s: calibration error {calibration_error(found):.4f}, {(found.p > SURE).sum()} above {SURE}"
        )
        print(bins.round(3).to_string())
    figure = Figure(figsize=(4.2, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.7")
    axes.errorbar(bins.p, bins.true, (bins.p * (1 - bins.p) / bins["count"]) ** 0.5, fmt="o")
    for p, true, count in bins.itertuples(index=False):
        axes.annotate(str(count), (p, true), xytext=(5, -10), textcoords="offset points", fontsize=8)
    axes.set(xlabel="probability of an edge", ylabel="share of those edges that are true")
    axes.set(xlim=(-0.03, 1.08), ylim=(-0.08, 1.05))
    figure.savefig(folder / "reliability.png", dpi=110)
    print(f"\nThe plot is in {folder / 'reliability.png'}")
