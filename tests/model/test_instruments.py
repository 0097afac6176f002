import pytest
import torch
from torch.distributions import MultivariateNormal

from pyro_crl._model.instruments import Readings

NAN = torch.nan


def readings(rows, tails, clamps):
    signal, scale = torch.tensor([1.0, -2.0, 0.5]), torch.tensor([0.5, 2.0, 1.0])
    shared = torch.tensor([[1.0, 0.0], [-0.7, 0.3], [0.2, 0.9]])
    values = (signal.expand(1, rows, 3), scale, torch.full((3,), tails), shared, torch.tensor([[clamps]]))
    return Readings(*(value.double() for value in values))


@pytest.mark.parametrize("clamps", [[NAN, NAN, NAN], [NAN, 7.0, NAN]])
def test_with_light_tails_the_free_columns_are_a_factor_model(clamps):
    law, free = readings(20, 1e-5, clamps), torch.tensor(clamps).isnan()
    covariance = (torch.eye(3) + law.shared @ law.shared.T) * law.scale.outer(law.scale)
    exact, x = MultivariateNormal(law.signal[..., free], covariance[free][:, free]), law.sample()
    assert torch.allclose(law.log_prob(x), exact.log_prob(x[..., free]))
    assert (x[..., ~free] == 7).all()


def test_heavy_tails_have_a_density_that_their_draws_follow():
    u, v = torch.linspace(-30, 30, 600).double(), torch.linspace(-90, 90, 600).double()
    grid = torch.cartesian_prod(u, v, torch.zeros(1).double())[None]
    law = readings(grid.shape[1], 0.6, [NAN, NAN, 0.0]).in_units(torch.ones(3), torch.tensor([2.0, 1.5, 1.0]))
    mass = law.log_prob(grid).exp() * (u[1] - u[0]) * (v[1] - v[0])
    assert mass.sum() == pytest.approx(1, abs=0.002)

    def corner(x):
        return (x[..., 0] > 5) & (x[..., 1] < -4)

    assert abs(corner(law.sample()).double().mean() - mass[corner(grid)].sum()) < 0.005
