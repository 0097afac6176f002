import pytest
import torch
from torch.distributions import MultivariateNormal

from pyro_crl._inference.initialise.heaps import limits_of
from pyro_crl._inference.rows import Rows
from pyro_crl._model.censored import CensoredReadings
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


LIMITS = torch.tensor([[0.8, -torch.inf, -1.0], [torch.inf, 0.5, 1.0]]).double()


def test_a_clipped_value_has_the_mass_beyond_its_limit():
    beyond = torch.linspace(0.5, 400, 200_000).double()
    rows = torch.stack([torch.full_like(beyond, 1.2), beyond, torch.full_like(beyond, 0.3)], -1)[None]
    exact = torch.trapezoid(readings(len(beyond), 0.6, [NAN] * 3).log_prob(rows).exp(), beyond).log()
    found = CensoredReadings(readings(1, 0.6, [NAN] * 3), LIMITS).log_prob(rows[:, :1])
    assert found.item() == pytest.approx(exact.item(), abs=1e-4)


@pytest.mark.parametrize("tails", [1e-4, 0.4])
def test_clipped_residuals_have_mean_zero_and_rise_with_the_signal_by_their_efficiency(tails):
    law, moved = (CensoredReadings(readings(400_000, tails, [NAN] * 3), LIMITS) for _ in range(2))
    step, means = 0.05 * law.scale, []
    for sign in (-1, 0, 1):
        torch.manual_seed(1)
        moved.signal = law.signal + sign * step
        means.append(law.residuals(moved.sample())[0].mean(0))
    assert (means[1] / law.scale).abs().max() < 0.01
    torch.testing.assert_close((means[2] - means[0]) / (2 * step), law.efficiency()[0, 0], atol=0.015, rtol=0)


def test_a_heap_is_a_limit_and_neither_rounding_nor_a_clamp_is():
    x = torch.randn(2, 2000, 4).double()
    x[..., 0].clamp_(-1.1, 2.0)
    x[..., 1].round_()
    x[1, :, 2] = -9
    x[0, :99, 3] = NAN
    assert limits_of(Rows.split(list(x))).T.tolist() == [[-1.1, 2.0]] + [[-torch.inf, torch.inf]] * 3
