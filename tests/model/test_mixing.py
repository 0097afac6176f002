import pytest
import torch

from pyro_crl import Model
from pyro_crl._inference.traces import log_density, row_sites
from pyro_crl._model.flow import Flow
from pyro_crl._model.linear import LinearGaussian
from pyro_crl._model.mixing import Mixing
from pyro_crl._model.residual import Residual, random_frequencies
from pyro_crl._model.sites import FittedValues

GRAPH = torch.tensor(0)


@pytest.fixture
def mixing():
    frequencies, flow = random_frequencies(torch.eye(2, 3)), Flow(1, 2)
    for parameter in flow.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    shared = {"unmixing": torch.eye(2, 3), "residual": 0.04 * torch.randn(2, len(frequencies))}
    fitted = FittedValues(shared, {"offsets": torch.tensor([[[0.0, 0.0]], [[0.2, -0.1]]])})
    layer = torch.eye(2, 3), frequencies, torch.ones(2, len(frequencies)), torch.tensor([False, True])
    return Mixing(flow, *layer, fitted).double().requires_grad_(False)


def test_mixing_undoes_unmixing_and_adds_the_offsets(mixing):
    x = 2 * torch.randn(1, 500, 2).double()
    z = mixing.unmix(x, GRAPH)[0]
    torch.testing.assert_close(mixing.mix(z, GRAPH, 0), x)
    torch.testing.assert_close(mixing.mix(z, GRAPH, 1), x + torch.tensor([0.2, -0.1]))


def test_the_density_with_drift_cycles_escapes_and_outliers_integrates_to_one(mixing):
    targets = torch.tensor([[[False, False]], [[True, False]]])
    model = Model._with_departures(
        ~torch.eye(2, dtype=torch.bool)[None], targets, LinearGaussian(2), mixing, True
    ).double()
    values = {
        "coefficients": [[0, 0.5, 0], [-0.8, 0, 0.1]],
        "precision": [1.0, 2.0],
        "intervened_mean": [1.0, 1.0],
        "intervened_precision": [2.0, 2.0],
        "drift": [0.2, 0.3, -0.3, 0.1, 0],
        "tails": [0.5, 0.0],
        "outliers": -2.0,
        "escapes": -1.0,
    }
    values = {name: torch.tensor(x).double() for name, x in values.items()} | mixing.fitted.all()
    steps = torch.linspace(-4, 4, 300).double()
    grid, widths = (
        torch.cartesian_prod(steps.sinh(), steps.sinh()),
        torch.cartesian_prod(steps.cosh(), steps.cosh()),
    )
    sites = row_sites(model, values, grid.expand(2, -1, -1))
    masses = log_density(sites).exp() * widths.prod(1) * (8 / 299) ** 2
    assert masses.sum(1).tolist() == pytest.approx([1, 1], abs=2e-3)

    latents = sites["latents"]["fn"].ordinary
    drawn, masses = latents.sample()[1], latents.log_prob(grid[None])[1].exp() * widths.prod(1)
    second = (grid.T * masses / masses.sum()) @ grid
    torch.testing.assert_close(drawn.T @ drawn / len(drawn), second, atol=0.03, rtol=0)


def test_a_layer_that_turns_a_row_about_folds_though_its_determinant_is_positive():
    frequencies = torch.tensor([[1.0, 0, -torch.pi / 2], [0, 1, -torch.pi / 2]])  # a sine of each coordinate
    y = torch.tensor([[0.0, 0], [3, 3]])
    layer = Residual(torch.eye(2, 3), torch.eye(2), -3 * torch.eye(2), frequencies, y)
    assert (layer.jacobian.det() > 0).all() and layer.folds().tolist() == [True, False]
