"""Which further terms an expansion has: the probable ones at their mode, and candidates at 0.

So on linear data the mode is that of linear mechanisms, and the terms cost one wider expansion.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..._model.graphs import greedy_dag
from ..._model.linear import WEIGHT_SCALES
from ..._model.terms import Terms
from ..space import CURVES, weights_of
from .approximation import Approximation
from .expansion import Laplace
from .scores import scores

# Budgets. Up to three latents there are no more terms than this, and an average latent has two parents at most.
TERMS_A_LATENT = 8
SCREENED_ROWS = 8000  # a budget: on these the candidates are ranked, before the best are expanded on all rows


def with_terms(laplace: Laplace, terms: Terms, free: bool = False, final: bool = False) -> Laplace:
    """The same point with other terms. New ones are 0, and unless they are ``free`` their prior holds them there."""
    former = laplace.saturated.terms
    values = laplace.values | {CURVES: terms.taking(former, laplace.values[CURVES])}
    freed = (terms.taking(former, is_free(laplace).double()) > 0) | free
    return Laplace.at(
        replace(laplace.saturated, terms=terms), values, laplace.widths | {CURVES: freed[:, None]}, final
    )


def is_free(laplace: Laplace) -> Tensor:
    """(G,) booleans: the terms that are no mere candidates."""
    return laplace.widths.get(CURVES, torch.ones_like(laplace.values[CURVES]))[:, 0] > 0


def without_cycles(laplace: Laplace) -> Laplace:
    """Only the terms that follow the order of the largest edges.

    Curved cycles can wrap the rows around the noise terms more than once. The likelihood is then no density, and
    can beat the true model's. A term that is dropped comes back as a candidate.
    """
    terms, required = laplace.saturated.terms, laplace.saturated.layout.graph_prior.required
    if not len(terms):
        return laplace
    sizes = _sizes(laplace) + min(WEIGHT_SCALES) * terms.edges.any(0)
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
    present, n = laplace.saturated.terms, laplace.saturated.layout.n
    possible, budget = replace(possible, units=present.units), TERMS_A_LATENT * n
    if len(possible) > budget and not possible.lasting:
        merit = _log_prob_of_edges(possible, laplace).masked_fill(possible.same(present).any(1), torch.inf)
        # Terms of two parents are too many to score, and seldom act without some effect of each parent alone.
        joint = possible.least > 1
        listed = ~joint | (
            merit.masked_fill(~joint, -torch.inf).argsort(descending=True).argsort() < 2 * budget
        )
        possible, merit = possible[listed], merit[listed]
        merit = merit + _score_statistics(with_terms(laplace, possible)) / 2
        count = max(budget, len(present) + budget // 2)
        possible = possible[merit.argsort(descending=True)[:count].sort().values]
    return with_terms(laplace, possible, final=True)


def _log_prob_of_edges(terms: Terms, laplace: Laplace) -> Tensor:
    """(G,): a rough guess that the edges of each term are present, from the size of their effects so far."""
    log_probs = -(min(WEIGHT_SCALES) ** 2 / (_sizes(laplace).square() + 1e-4)).log1p()
    return (log_probs.T[terms.child] * terms.parents).sum(1)


def worth_training(found: Approximation, allowed: Terms) -> Terms:
    """Those for SVI: the probable ones, and if any edge is curved, all that act along edges more than faint.

    A flow that has bent to hide one curve has most likely hidden others. A noise term that is not normal passes for
    curves too, so any probable term brings in the shapes of all.
    """
    probable, weights = found.laplace.saturated.terms[found.probable], weights_of(found.laplace.values)
    curved = probable.edges.any(0)
    clear = allowed.acting(curved | (weights.T.abs() > min(WEIGHT_SCALES))) & (allowed.least == 1)
    shapes = (allowed.least == 0) & (len(probable) > 0)
    return allowed[allowed.same(probable).any(1) | (clear & curved.any()) | shapes]


def _sizes(laplace: Laplace) -> Tensor:
    """(n, n): of each edge's effect so far, with a row for each cause."""
    return weights_of(laplace.values).T.hypot(laplace.saturated.terms.by_edge(laplace.values[CURVES]))


@torch.no_grad()
def _score_statistics(laplace: Laplace) -> Tensor:
    """(G,): for each term, the sum of its coefficients' squared score statistics, with all else held fixed."""
    saturated, curves = laplace.saturated, laplace.values[CURVES]
    rows, sums = (
        saturated.codes.blocks(SCREENED_ROWS // len(saturated.movable)),
        curves.new_zeros(2, curves.numel()),
    )
    for _, _, shared, _ in scores(saturated, laplace.values, rows, False):
        own = shared[..., saturated.space.shared[CURVES]]
        sums += torch.stack([own.sum((0, 1)), own.square().sum((0, 1))])
    return (sums[0].square() / sums[1].clamp(min=1e-12)).view_as(curves).sum(1)
