"""The priors over graphs and over targets."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import comb, logit

from .graphs import all_dags, share_of_orders

EdgePrior = float | Mapping[tuple[int, int], float] | None


@dataclass(frozen=True)
class GraphPrior:
    """A uniform order, then each forward edge with its own odds.

    ``log_odds`` is (n, n). It is −∞ for a forbidden edge, and +∞ for a required one.
    """

    log_odds: np.ndarray

    @classmethod
    def of(cls, n: int, edge_prior: EdgePrior = None, usual: float | None = None) -> Self:
        """From the probability of a forward edge, or those of some edges.

        Any other edge has the ``usual`` one, by default min(½, 2/(n − 1)). An edge is forward half of the time.
        One that is listed has its odds scaled to give the listed value.
        """
        listed = edge_prior if isinstance(edge_prior, Mapping) else {}
        usual = 2 / max(n - 1, 4) if usual is None else usual
        p = usual if edge_prior is None or isinstance(edge_prior, Mapping) else edge_prior
        log_odds = np.full((n, n), logit(p))
        for edge, probability in listed.items():
            log_odds[edge] += logit(probability) - logit(p / 2)
        np.fill_diagonal(log_odds, -np.inf)
        return cls(log_odds)

    @property
    def required(self) -> np.ndarray:
        return self.log_odds == np.inf

    @property
    def forbidden(self) -> np.ndarray:
        return self.log_odds == -np.inf

    def of_parents(self, parents: np.ndarray) -> np.ndarray:
        """Each latent's term, (..., n), where row j of the (..., n, n) booleans holds j's parents."""
        present, absent = np.where(self.required, 0, self.log_odds), np.where(self.required, -np.inf, 0)
        return np.where(parents, present.T, absent.T).sum(-1)

    def of_graphs(self, graphs: np.ndarray) -> np.ndarray:
        """The log-probability of (K, n, n) DAGs, up to a constant."""
        return np.log(share_of_orders(graphs)) + self.of_parents(graphs.mT).sum(-1)

    def allowed(self) -> tuple[np.ndarray, np.ndarray]:
        """Every DAG that the prior allows, and its log-probability up to a constant."""
        dags = all_dags(len(self.log_odds))
        log_probs = self.of_graphs(dags)
        return dags[log_probs > -np.inf], log_probs[log_probs > -np.inf]

    def renamed(self, order: np.ndarray) -> Self:
        """The same prior, with latent ``order[i]`` called i."""
        return type(self)(self.log_odds[np.ix_(order, order)])


def subsets(n: int, most: int) -> np.ndarray:
    """Every set of up to ``most`` latents, as rows of booleans: the empty one, the single ones, and so on."""
    members = [chosen for size in range(most + 1) for chosen in itertools.combinations(range(n), size)]
    masks = np.zeros((len(members), n), bool)
    for mask, chosen in zip(masks, members, strict=True):
        mask[list(chosen)] = True
    return masks


def target_log_prior(targets: np.ndarray) -> np.ndarray:
    """For (..., n) sets, up to a constant: each number of targets is equally likely, then each such set."""
    return -np.log(comb(targets.shape[-1], targets.sum(-1)))
