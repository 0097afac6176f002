import numpy as np
import pytest
import torch

from pyro_crl import simulate
from pyro_crl._inference.neural.evidence import Evidence
from pyro_crl._inference.linear.climb import search_large
from pyro_crl._inference.neural.heads import scores
from pyro_crl._inference.linear.search import contenders, search

FLOW = torch.tensor([0])


def listed(problem, temperature=1):
    found = search(problem.moments, FLOW, problem.heads, problem.layout, 1, (), False)
    return found, Evidence.over(found.graphs, scores(found, problem.moments, problem.layout, temperature), 1)


def unlisted(problem):
    return search_large(problem.moments, FLOW, problem.heads, problem.layout, 1)


@pytest.mark.parametrize(("n", "seed"), [(2, 0), (3, 1), (3, 2), (4, 3), (5, 4), (7, 5), (12, 6)])
def test_under_a_linear_mixing_the_search_finds_graph_and_latents(n, seed, linearly_mixed):
    problem = linearly_mixed(simulate(n, rows=5000, seed=seed))
    found, evidence = listed(problem) if n <= 5 else unlisted(problem)
    best = evidence.pooled.argmax()
    assert np.array_equal(found.graphs[best], problem.graph)
    z = found.heads[0, best, :, :n] @ problem.rows.values.T
    assert torch.cat([z, problem.latents.T]).corrcoef()[:n, n:].diagonal().abs().min() > 0.99
    assert n <= 5 or 0.3 < evidence.pooled.exp().sum() < 1


def test_contenders_are_the_leader_and_graphs_that_dispute_it(linearly_mixed):
    problem = linearly_mixed(simulate(3, rows=300, seed=1))
    found = listed(problem)[0]
    chosen = found.graphs[contenders(found, problem.moments, problem.layout, 1, 12)].numpy()
    assert np.array_equal(chosen[0], problem.graph)
    assert len(np.unique(chosen, axis=0)) == len(chosen)
    assert np.array_equal((chosen != problem.graph).any(0), ~np.eye(3, dtype=bool))


def test_a_high_temperature_returns_the_posterior_to_the_prior(linearly_mixed):
    problem = linearly_mixed(simulate(rows=300))
    assert listed(problem)[1].pooled.exp().max() > 0.99
    assert listed(problem, 1e8)[1].pooled.exp().sort().values.tolist() == pytest.approx(
        [0.25, 0.25, 0.5], abs=0.01
    )
