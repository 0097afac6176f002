import itertools
import math
from collections import Counter

import numpy as np
import pytest
from scipy.special import softmax

from pyro_crl._model.graphs import all_dags, is_cyclic, share_of_orders
from pyro_crl._model.priors import GraphPrior


def edge_marginals(prior):
    dags, log_probs = prior.allowed()
    return np.tensordot(softmax(log_probs), dags, 1)


@pytest.mark.parametrize(("n", "count"), [(1, 1), (2, 3), (3, 25), (4, 543), (5, 29281)])
def test_every_dag_is_listed_once(n, count):
    dags = all_dags(n)
    assert len({graph.tobytes() for graph in dags}) == len(dags) == count
    assert not np.linalg.matrix_power(dags.astype(int), n).any()


@pytest.mark.parametrize("p", [None, 0.2])
def test_the_prior_is_a_uniform_order_then_independent_edges(p):
    mass, chance = Counter(), p or 0.5
    for order in itertools.permutations(range(3)):
        for present in itertools.product([False, True], repeat=3):
            graph = np.zeros((3, 3), bool)
            for (i, j), edge in zip(itertools.combinations(order, 2), present, strict=True):
                graph[i, j] = edge
            mass[graph.tobytes()] += np.where(present, chance, 1 - chance).prod() / 6
    dags, log_probs = GraphPrior.of(3, p).allowed()
    assert softmax(log_probs) == pytest.approx([mass[graph.tobytes()] for graph in dags])


def test_edges_get_rarer_beyond_five_latents():
    graphs = np.zeros((2, 9, 9), bool)
    graphs[1, 0, 1] = True
    assert np.diff(GraphPrior.of(9).of_graphs(graphs)) == pytest.approx(np.log(0.25 / 0.75 / 2))


@pytest.mark.parametrize("p", [0, 0.1, 0.9, 1])
def test_a_listed_edge_has_the_listed_probability(p):
    assert edge_marginals(GraphPrior.of(4, {(2, 0): p}))[2, 0] == pytest.approx(p)


def test_the_share_of_orders_of_a_large_graph_is_the_count(rng):
    places = np.array(list(itertools.permutations(range(7))))
    for density in (0.1, 0.3, 0.6):
        graph = np.triu(rng.random((7, 7)) < density, 1)
        causes, effects = graph.nonzero()
        count = (places[:, causes] < places[:, effects]).all(1).sum()
        assert share_of_orders(graph[None]) == pytest.approx(count / math.factorial(7))


def test_cycles_of_any_length_are_found():
    assert all(is_cyclic(np.roll(np.eye(n, dtype=bool), 1, 0)) for n in range(1, 21))
    assert not is_cyclic(np.eye(20, k=1, dtype=bool))


def test_a_sampled_share_of_orders_is_close_to_the_exact_one(rng, monkeypatch):
    graphs = np.triu(rng.random((5, 18, 18)) < 0.12, 1)
    tree = np.zeros((1, 18, 18), bool)
    tree[0, np.arange(17) // 2, np.arange(1, 18)] = True
    exact = share_of_orders(graphs), share_of_orders(tree)
    monkeypatch.setattr("pyro_crl._model.graphs.MAX_FULL", 10)
    assert share_of_orders(graphs) == pytest.approx(exact[0], rel=0.15, abs=0)
    assert share_of_orders(tree) == pytest.approx(exact[1], rel=1e-9, abs=0)
