from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pyro_crl import simulate
from pyro_crl._inference.neural.evidence import Evidence
from pyro_crl._inference.neural.survey import survey
from pyro_crl._model import conjugate
from pyro_crl._model.priors import GraphPrior


def weak(n, seed, rows, first=0.0):
    weights = np.triu(np.random.default_rng(seed).normal(0, 1.2 / rows**0.5, (n, n)), 1)
    weights[0, 1] += first
    return simulate(n, rows=rows, weights=weights, seed=seed)


def in_doubt(edges):
    return bool(((edges > 0.05) & (edges < 0.95)).any())


@pytest.mark.parametrize("edge_prior", [None, 0.1, {(0, 1): 1, (2, 1): 0, (2, 0): 0.7}])
@pytest.mark.parametrize("n", [3, 4])
def test_on_the_same_scores_the_large_route_is_exact_enumeration(n, edge_prior):
    truth, prior = weak(n, 11, 100), GraphPrior.of(n, edge_prior)
    u = torch.nn.functional.pad(torch.tensor(np.stack(list(truth.latents.values()))), (0, 1), value=1.0)
    scorer = SimpleNamespace(
        log_evidence=lambda parents: conjugate.log_evidence(u.mT @ u, parents.mT, torch.tensor(truth.targets))
    )
    dags, log_prior = (torch.tensor(x) for x in prior.allowed())
    exact = Evidence.over(dags, (log_prior + scorer.log_evidence(dags.mT).sum(-1))[None], 1)
    graphs, evidence = survey([scorer], prior, torch.tensor(prior.required), 1)
    assert in_doubt(exact.edges)
    torch.testing.assert_close(evidence.edges, exact.edges)
    torch.testing.assert_close(evidence.pooled.topk(4).values, exact.pooled.topk(4).values)
    assert torch.equal(graphs[evidence.pooled.argmax()], dags[exact.pooled.argmax()])
