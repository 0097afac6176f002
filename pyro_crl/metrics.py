"""Scores against a known truth. Latents have no true order, so each score matches them first.

Latents are (rows, n) arrays, or mappings from environments to such arrays, which are pooled.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata

if TYPE_CHECKING:
    from ._result import Posterior

__all__ = ["expected_shd", "match", "mcc", "shd"]

_Latents = ArrayLike | Mapping[Any, np.ndarray]
_Method = Literal["pearson", "spearman"]


def match(latents: _Latents, true_latents: _Latents, *, method: _Method = "pearson") -> np.ndarray:
    """For each true latent, the index of its estimate: ``latents[:, order]`` lines up with the truth.

    Example:
        >>> z = np.random.default_rng(0).normal(size=(100, 3))
        >>> match(-z[:, [1, 2, 0]], z)
        array([2, 0, 1])
    """
    return linear_sum_assignment(_correlations(latents, true_latents, method), maximize=True)[1]


def mcc(latents: _Latents, true_latents: _Latents, *, method: _Method = "pearson") -> float:
    """The mean absolute correlation of matched latents. Use Spearman's if only their ranks are defined."""
    correlations = _correlations(latents, true_latents, method)
    return float(correlations[linear_sum_assignment(correlations, maximize=True)].mean())


def shd(graph: ArrayLike, true_graph: ArrayLike, order: ArrayLike | None = None) -> int:
    """The structural Hamming distance, where a reversed edge counts once.

    ``order`` comes from :func:`match`; without it the latents are taken to be matched already.

    Example:
        >>> shd([[0, 1], [0, 0]], [[0, 0], [1, 0]]), shd([[0, 1], [0, 0]], [[0, 0], [1, 0]], order=[1, 0])
        (1, 0)
    """
    matched, truth = _matched(np.asarray(graph).astype(bool), true_graph, order)
    return int(np.triu((matched != truth) | (matched != truth).T).sum())


def expected_shd(post: "Posterior", true_graph: ArrayLike, order: ArrayLike | None = None) -> float:
    """The posterior mean of :func:`shd`, over all graphs, listed or not."""
    probs, truth = _matched(post.edge_probs, true_graph, order)
    return float(np.triu(np.where(truth, 1 - probs, np.where(truth.T, 1 - probs.T, probs + probs.T))).sum())


def _matched(
    edges: np.ndarray, true_graph: ArrayLike, order: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    truth = np.asarray(true_graph).astype(bool)
    if edges.shape != truth.shape or truth.shape != (len(truth),) * 2:
        raise ValueError(f"The graphs have shapes {edges.shape} and {truth.shape}. Pass two of (n, n).")
    places = np.arange(len(truth)) if order is None else np.asarray(order)
    if sorted(places.tolist()) != list(range(len(truth))):
        raise ValueError(
            f"order={places.tolist()} is no permutation of the latents. Pass the result of match()."
        )
    return edges[np.ix_(places, places)], truth


def _correlations(latents: _Latents, true_latents: _Latents, method: str) -> np.ndarray:
    """Absolute correlations, with a row for each true latent. A constant correlates with nothing."""
    if method not in ("pearson", "spearman"):
        raise ValueError(f"method={method!r} is unknown. Pass 'pearson' or 'spearman'.")
    if isinstance(latents, Mapping) and isinstance(true_latents, Mapping):
        if set(latents) != set(true_latents):
            raise ValueError(
                f"The environments differ: {list(latents)} and {list(true_latents)}. Pass the same."
            )
        true_latents = {name: true_latents[name] for name in latents}
    estimate, truth = _pooled(latents), _pooled(true_latents)
    if estimate.shape != truth.shape:
        raise ValueError(
            f"The latents have shapes {estimate.shape} and {truth.shape}. Pass the same rows and n."
        )
    both = np.hstack([truth, estimate])
    both = rankdata(both, axis=0) if method == "spearman" else both
    both = both - both.mean(0)
    both /= np.maximum(np.linalg.norm(both, axis=0), np.finfo(float).tiny)
    return np.abs(both[:, : truth.shape[1]].T @ both[:, truth.shape[1] :])


def _pooled(latents: _Latents) -> np.ndarray:
    values = np.concatenate(list(latents.values())) if isinstance(latents, Mapping) else np.asarray(latents)
    if values.ndim < 2 or not values.size or not np.isfinite(values).all():
        raise ValueError("The latents are empty, or not a table of finite numbers. Pass (rows, n) arrays.")
    return values.reshape(-1, values.shape[-1]).astype(float)
