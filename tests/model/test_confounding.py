import numpy as np
import pytest
import torch

from pyro_crl import Simulation
from pyro_crl._inference.graphs.draws import draw_mechanisms
from pyro_crl._inference.graphs.evidence import Evidence
from pyro_crl._inference.graphs.posterior import weigh_graphs
from pyro_crl._model.confounding import correlations


def test_an_intervention_cuts_its_targets_correlations_and_no_others():
    values = torch.tensor([0.5, -0.3, 0.2]).atanh()
    found = correlations(values, torch.tensor([[0, 0, 0], [0, 1, 0]]).bool()).numpy()
    assert found[0] == pytest.approx(np.array([[1, 0.5, -0.3], [0.5, 1, 0.2], [-0.3, 0.2, 1]]))
    assert found[1] == pytest.approx(np.array([[1, 0, -0.3], [0, 1, 0], [-0.3, 0, 1]]))


def test_correlations_that_are_at_odds_are_shrunk_and_keep_their_signs():
    values = torch.randn(50, 45) * (torch.rand(50, 45) < 0.3)
    found = correlations(values, torch.zeros(10, dtype=torch.bool))
    assert torch.linalg.eigvalsh(found).min() > 0
    assert found[:, *torch.triu_indices(10, 10, 1)].sign().equal(values.sign())


@pytest.mark.parametrize("sign", [1, -1])
def test_draws_are_on_the_scale_of_confounded_latents_and_follow_their_signs(
    sign, approximated, rng, unvalidated
):
    z, targets = rng.normal(size=(3, 4000, 2)), np.eye(3, 2, -1, dtype=bool)
    z[0] = z[0] @ np.linalg.cholesky([[1, 0.7], [0.7, 1]]).T
    z += 3 * targets[:, None]
    z[:2, :, 1] += z[:2, :, 0]
    found = approximated(Simulation({}, dict(enumerate(z)), np.eye(2, k=1), targets))
    layout, spread = found.laplace.saturated.layout, torch.tensor(z[0].std(0) * [1, sign])
    evidence = Evidence.of(found.likelihoods, found.coefficients, layout.allowed)
    samples = weigh_graphs([evidence], layout.graph_prior).samples[0]
    draws = draw_mechanisms(found, evidence, samples, layout, 0 * spread, spread)
    assert draws.weights[:, 0, 1].mean() == pytest.approx(sign, abs=0.1)
    assert draws.noise_scale.mean(0).tolist() == pytest.approx([1, 1], abs=0.1)
    assert draws.sites["confounding"].tanh().median() == pytest.approx(0.7 * sign, abs=0.1)
