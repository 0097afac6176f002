"""Which further terms an expansion has: the probable ones at their mode, and candidates at 0.

So on linear data the mode is that of linear mechanisms, and the terms cost one wider expansion.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..._model.graphs import greedy_dag
from ..._model.linear import WEIGHT_SCALES
from ..._model.terms import Terms
from .expansion import Laplace
from .parameters import Parameters

# Budgets. Up to three latents there are no more terms than this, and an average latent has two parents at most.
TERMS_A_LATENT = 8
SCREENED_ROWS = 8000  # a budget: on these the candidates are ranked, before the best are expanded on all rows


def with_terms(laplace: Laplace, terms: Terms, free: bool = False, final: bool = False) -> Laplace:
    """The same point with other terms. New ones are 0, and unless they are ``free`` their prior holds them there."""
    former = laplace.model.terms

    def moved(point: Parameters) -> Parameters:
        return replace(point, curves=terms.taking(former, point.curves))

    point, freed = moved(laplace.point), (terms.taking(former, laplace.prior.curves) > 0) | free
    # One normal stands for each term's prior, as for a weight's.
    scales = (1 + point.curves.square().mean(1)).sqrt() * freed
    prior = replace(laplace.prior, mean=moved(laplace.prior.mean), curves=scales)
    return Laplace.at(replace(laplace.model, terms=terms), prior, point, final)


def without_cycles(laplace: Laplace, required: np.ndarray) -> Laplace:
    """Only the terms that follow the order of the largest edges.

    Curved cycles can wrap the rows around the noise terms more than once. The likelihood is then no density, and
    can beat the true model's. A term that is dropped comes back as a candidate.
    """
    terms, point = laplace.model.terms, laplace.point
    sizes = point.weights.T.hypot(terms.by_edge(point.curves)) + min(WEIGHT_SCALES) * terms.edges.any(0)
    order = torch.as_tensor(greedy_dag(sizes.cpu().numpy(), required), device=sizes.device)
    return with_terms(laplace, terms[terms.acting(order)])


def one_way(terms: Terms) -> Terms:
    """Between two latents, only the terms of the direction that has more of them.

    Weights alone fit a mechanism that levels off by a cycle that is equal both ways, so they can't tell its direction.
    """
    counts = terms.edges.sum(0)
    return terms[terms.acting(counts >= counts.T)]


def with_candidates(laplace: Laplace, possible: Terms) -> Laplace:
    """Add as many terms as the budget allows: those with the largest scores, and the likeliest edges."""
    present, n = laplace.model.terms, len(laplace.point.weights)
    possible, budget = replace(possible, units=present.units), TERMS_A_LATENT * n
    if len(possible) > budget and not possible.lasting:
        merit = _log_prob_of_edges(possible, laplace).masked_fill(possible.same(present).any(1), torch.inf)
        # Terms of two parents are too many to score, and seldom act without some effect of each parent alone.
        joint = possible.least > 1
        listed = ~joint | (
            merit.masked_fill(~joint, -torch.inf).argsort(descending=True).argsort() < 2 * budget
        )
        possible, merit = possible[listed], merit[listed]
        wide, codes = with_terms(laplace, possible), laplace.model.codes
        some = codes.thinned(SCREENED_ROWS // len(codes.sizes))
        merit = merit + wide.model.of_rows(some).score_statistics(wide.point) / 2
        count = max(budget, len(present) + budget // 2)
        possible = possible[merit.argsort(descending=True)[:count].sort().values]
    return with_terms(laplace, possible, final=True)


def _log_prob_of_edges(terms: Terms, laplace: Laplace) -> Tensor:
    """(G,): a rough guess that the edges of each term are present, from the size of their effects so far."""
    present, point = laplace.model.terms, laplace.point
    squares = point.weights.T.square() + present.by_edge(point.curves).square()
    log_probs = -(min(WEIGHT_SCALES) ** 2 / (squares + 1e-4)).log1p()
    return (log_probs.T[terms.child] * terms.parents).sum(1)
