import pytest
import torch

from pyro_crl._inference.laplace.gaussian import Block
from pyro_crl._model.saturated import LATENT_ERROR, spurious_effects


@pytest.mark.parametrize("drift", [0.05, 0.4])
def test_a_weight_may_drift_by_the_shortcut_that_an_error_in_its_mediator_makes(drift):
    true, scales = torch.tensor([[0, 0, 0], [1.3, 0, 0], [0, -0.8, 0]]), torch.tensor([0.2, drift, 0.01])
    total = (torch.eye(3) - true).inverse()
    measured = total @ total.T
    measured[1, 1] += LATENT_ERROR * (3 * drift) ** 2
    shortcut, direct = torch.linalg.solve(measured[:2, :2], measured[:2, 2])

    fitted = true.clone()
    fitted[2, 1] = direct
    found = spurious_effects(fitted, scales).fill_diagonal_(0)
    assert found.nonzero().tolist() == [[0, 1], [1, 2], [2, 0]]  # the two edges reversed, and the shortcut
    torch.testing.assert_close(found[2, 0], shortcut.abs())


def test_an_error_in_a_parent_links_its_children_by_half_of_their_residuals_covariance(rng):
    weights, scales = torch.tensor([[0, 0, 0], [30.0, 0, 0], [-12, 0, 0]]), torch.tensor([0.1, 0.5, 0.02])
    z = torch.tensor(rng.normal(size=(100_000, 3))).float() @ (torch.eye(3) - weights).inverse().T
    z[:, 0] += (LATENT_ERROR * (3 * 0.1) ** 2) ** 0.5 * torch.randn(len(z))
    covariance = (z - z @ weights.T).T.cov()[1, 2]
    assert spurious_effects(weights, scales)[1, 2].item() == pytest.approx(-covariance.item() / 2, rel=0.03)


def test_an_error_in_a_parent_reverses_its_edge_by_half_of_the_residuals_covariance(rng):
    weights, scales = torch.tensor([[0, 0], [4.0, 0]]), torch.tensor([0.4, 0.1])
    z = torch.tensor(rng.normal(size=(100_000, 2))).float() @ (torch.eye(2) - weights).inverse().T
    z[:, 0] += (LATENT_ERROR * (2 * 0.4) ** 2) ** 0.5 * torch.randn(len(z))
    covariance, found = (z - z @ weights.T).T.cov()[0, 1], spurious_effects(weights, scales)
    assert found[0, 1].item() == pytest.approx(-covariance.item() / 2, rel=0.03)
    assert found[1, 0] == 0


def test_the_drift_around_a_lost_latent_can_be_integrated_out_despite_rounding():
    weights, scales = torch.tensor([[0, 0, 0], [80.0, 0, 0], [-50, 0, 0]]), torch.tensor([3.0, 1, 1])
    drift = spurious_effects(weights, scales)[[1, 2], [2, 1]].double()
    # The rows determine only the sum of the siblings' two weights, and rounding leaves the difference below 0.
    information = 1e4 * torch.ones(2, 2).double() - 1e-8 * torch.eye(2).double()
    assert Block.of(torch.ones_like(drift), information, drift).log_integral.isfinite()
    assert (drift > 5).all()
