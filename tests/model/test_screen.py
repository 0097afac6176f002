"""The parts of a screen's model, against exact answers."""

import numpy as np
import pytest
import torch
from scipy import stats

from pyro_crl._model.column_laws import law_of
from pyro_crl._model.interventions import CHANGED, KEEPS_WEIGHTS, Soft
from pyro_crl._model.surface import Background, Evidence, Surface


def surface(curve):
    return Surface(
        weights=torch.cat([torch.randn(4, 3), curve * torch.randn(4, 5)], 1),
        frequencies=torch.randn(5, 3) / 2,
        background=torch.randn(4, 2),
        state_logits=torch.tensor([0.0, 1.0]),
        state_means=torch.tensor([[1.0, 0.0], [-1.0, 0.5]]),
        state_scales=torch.tensor([0.5, 1.5]),
        state_root=torch.tensor([[1.0, 0.0], [0.4, 0.7]]),
        spread=torch.eye(2) * 2,
        starts=torch.randn(50, 2),
    )


@pytest.mark.parametrize("counts", [True, False])
def test_a_columns_derivatives_are_those_of_its_density_and_a_gap_has_none(counts):
    law, dispersion = law_of(counts), torch.tensor([0.1, 0.5, 2.0]).double()
    x, signal = (
        torch.tensor([[0, 7, torch.nan]]).double(),
        torch.tensor([[0.5, 1.0, 2.0]]).double().requires_grad_(),
    )
    (score,) = torch.autograd.grad(law.log_prob(x, signal, dispersion).sum(), signal, create_graph=True)
    found = law.derivatives(x, signal.detach(), dispersion)
    assert torch.allclose(found.score, score) and not score[0, 2]
    assert torch.allclose(found.curvature, -torch.autograd.grad(score.sum(), signal)[0])


def test_a_censored_column_has_the_derivatives_the_mean_and_the_information_of_its_density():
    limits = torch.tensor([[-0.5, -torch.inf, 0.0], [1.0, 0.2, torch.inf]]).double()
    law, dispersion = law_of(False, limits), torch.tensor([0.5, 2.0, 1.0]).double()
    signal = torch.tensor([0.3, 1.0, -0.4]).double().repeat(40_000, 1).requires_grad_()
    x = law.distribution(signal, dispersion).sample()
    (score,) = torch.autograd.grad(law.log_prob(x, signal, dispersion).sum(), signal, create_graph=True)
    found = law.derivatives(x, signal.detach(), dispersion)
    assert torch.allclose(found.score, score)
    assert torch.allclose(found.curvature, -torch.autograd.grad(score.sum(), signal)[0])
    assert torch.allclose(found.information[0], found.score.square().mean(0), rtol=0.03)
    assert torch.allclose(law.distribution(signal, dispersion).mean[0], x.mean(0), atol=0.01)
    at_limit = law.log_prob(limits[1].nan_to_num(posinf=1), signal[0], dispersion)[0].item()
    assert at_limit == pytest.approx(stats.norm.logsf(1.0, 0.3, 0.5**0.5))


def test_counts_have_the_stated_mean_and_variance():
    law = law_of(True).distribution(torch.tensor(5.0).log(), torch.tensor(0.4))
    assert (law.mean.item(), law.variance.item()) == pytest.approx((5, 5 + 0.4 * 25))


def test_a_flat_surface_has_the_posterior_of_a_linear_model():
    flat, u, root = surface(0), torch.randn(6, 4).double(), torch.randn(4, 4).double()
    information, design = root @ root.T, torch.cat([flat.weights[:, :2], flat.background], 1)
    mean, covariance = flat.posterior(Evidence(u @ information, information.expand(6, -1, -1)))
    exact = (design.T @ information @ design + torch.tensor([0.5, 0.5, 1, 1]).diag()).inverse()
    assert torch.allclose(covariance, exact)
    assert torch.allclose(mean, (u - flat.weights[:, 2]) @ information @ design @ exact)


def test_exact_factors_give_back_their_code_on_a_curved_surface():
    curved, code = surface(0.2), torch.randn(20, 2).double()
    information = 1e8 * torch.eye(4).double().expand(20, -1, -1)
    evidence = Evidence(1e8 * curved(code), information)
    assert torch.allclose(curved.code(evidence), code, atol=1e-4)
    assert torch.allclose(curved.slopes(code)[0], torch.autograd.functional.jacobian(curved, code[0]))


def test_the_background_is_its_mixture_of_normals():
    own, value = surface(0), np.array([0.3, -1.0])
    shares, shape = own.state_logits.softmax(0).numpy(), (own.state_root @ own.state_root.T).numpy()
    parts = zip(shares, own.state_means.numpy(), own.state_scales.numpy(), strict=True)
    exact = sum(p * stats.multivariate_normal(mean, s**2 * shape).pdf(value) for p, mean, s in parts)
    assert Background(own).log_prob(torch.tensor(value)).item() == pytest.approx(np.log(exact))
    assert Background(own).sample((40_000,)).mean(0) == pytest.approx(
        shares @ own.state_means.numpy(), abs=0.03
    )


def test_soft_interventions_can_show_an_edge_and_can_hardly_deny_one():
    graphs = torch.tensor([[[0, 0], [0, 0]], [[0, 1], [0, 0]]]).bool()
    shown, denied = (
        Soft().log_evidence(graphs, torch.full((2, 2), size)).diff().item() for size in (20.0, -20.0)
    )
    assert shown == pytest.approx(20 + np.log((1 - KEEPS_WEIGHTS) * CHANGED))
    assert denied == pytest.approx(np.log(1 - (1 - KEEPS_WEIGHTS) * CHANGED), abs=1e-6)
