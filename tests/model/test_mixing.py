import pytest
import torch

from pyro_crl._model.drift import Drifted
from pyro_crl._model.flow import Flow
from pyro_crl._model.linear import LinearSCM
from pyro_crl._model.mixing import Mixing
from pyro_crl._model.observation import Mixed
from pyro_crl._model.residual import Residual, random_frequencies

GRAPH = torch.tensor(0)


@pytest.fixture
def mixing():
    frequencies, flow = random_frequencies(torch.eye(2, 3)), Flow(1, 2)
    for parameter in flow.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    weights = torch.cat([torch.eye(2, 3), 0.04 * torch.randn(2, len(frequencies))], 1)
    built = Mixing(flow, weights[None], frequencies, torch.tensor([False, True])).double()
    built.set(0.15, torch.tensor([[[9.0, 9.0], [0.2, -0.1]]]), torch.tensor([[2.0]]))
    return built.requires_grad_(False)


def test_mixing_undoes_unmixing_and_adds_the_offsets(mixing):
    x = 2 * torch.randn(1, 500, 2).double()
    z = mixing.unmix(x, GRAPH)[0]
    torch.testing.assert_close(mixing.mix(z, GRAPH, 0), x)
    torch.testing.assert_close(mixing.mix(z, GRAPH, 1), x + torch.tensor([0.2, -0.1]))


def test_the_density_with_drift_cycles_and_outliers_integrates_to_one(mixing):
    weights, drift = (
        torch.tensor([[0, 0.5], [-0.8, 0]]).double(),
        torch.tensor([[0.2, 0, 0.3], [-0.3, 0.1, 0]]).double(),
    )
    scm = LinearSCM(weights.expand(2, 1, 2, 2), torch.zeros(2).double(), torch.tensor([1.0, 2.0]).double())
    latents = Drifted(scm, drift.expand(2, 1, 2, 3), torch.tensor([0.5, 0.0]).double())
    steps = torch.linspace(-4, 4, 300).double()
    grid, widths = (
        torch.cartesian_prod(steps.sinh(), steps.sinh()),
        torch.cartesian_prod(steps.cosh(), steps.cosh()),
    )
    masses = (
        Mixed(latents, mixing, GRAPH).log_prob(grid.expand(2, -1, -1)).exp() * widths.prod(1) * (8 / 299) ** 2
    )
    assert masses.sum(1).tolist() == pytest.approx([1, 1], abs=2e-3)

    drawn, masses = (
        latents.expand((2, 50_000)).sample()[0],
        latents.log_prob(grid[None])[0].exp() * widths.prod(1),
    )
    second = (grid.T * masses / masses.sum()) @ grid
    torch.testing.assert_close(drawn.T @ drawn / len(drawn), second, atol=0.03, rtol=0)


def test_a_layer_that_turns_a_row_about_folds_though_its_determinant_is_positive():
    frequencies = torch.tensor([[1.0, 0, -torch.pi / 2], [0, 1, -torch.pi / 2]])  # a sine of each coordinate
    y = torch.tensor([[0.0, 0], [3, 3]])
    layer = Residual(torch.cat([torch.eye(2, 3), -3 * torch.eye(2)], 1), frequencies, y)
    assert (layer.jacobian.det() > 0).all() and layer.folds().tolist() == [True, False]
