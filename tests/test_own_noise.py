"""A user's law of the readings."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm

import pyro_crl
from pyro_crl._inference.initialise.noise.estimates import Estimates
from pyro_crl._inference.rows import Rows
from pyro_crl._model.own_noise import OwnVariational


class Normal(pyro_crl.Noise):
    def log_prob(self, x, signal, scale):
        return torch.distributions.Normal(signal, scale).log_prob(x)

    def sample(self, signal, scale):
        return torch.normal(signal, scale)


class Switch(pyro_crl.Noise):
    """Reads 0.7 above a threshold, and 0.1 below. Single precision holds neither value."""

    def log_prob(self, x, signal, scale):
        assert ((x == 0.7) | (x == 0.1)).all() and x.shape == signal.shape == scale.shape
        return torch.special.log_ndtr((signal - 0.4) / scale.where(x == 0.7, -scale))

    def sample(self, signal, scale):
        return torch.full_like(signal, 0.1).masked_fill(torch.normal(signal, scale) > 0.4, 0.7)


def linear_instruments(law, d):
    model = OwnVariational(2, d, 2, law).double().requires_grad_(False)
    model.instruments.linear.normal_()
    model.encoder.down.normal_()
    model.mean.fill_(0.4)
    model.scale.uniform_(0.5, 3)
    return model


def test_the_efficiency_of_a_threshold_is_that_of_probit_regression():
    model, levels = linear_instruments(Switch(), 3), np.array([-1.5, 0.0, 0.8])
    signal = torch.tensor(levels).expand(2000, 3)
    t = levels / model.instruments.readings(signal).scale[0].numpy()
    exact = norm.pdf(t) ** 2 / (norm.cdf(t) * norm.sf(t))
    assert model.efficiency(signal, signal).mean(0).numpy() == pytest.approx(exact, rel=0.03)


def test_under_a_normal_law_the_residuals_and_the_error_are_those_of_least_squares():
    model, codes = linear_instruments(Normal(), 20), torch.randn(2, 2000, 2).double()
    model.encoder.down.zero_()  # so the proposal is 0, and the step goes all the way
    law, signal = model.readings(codes), model.instruments.signal(codes)
    x = law.sample()
    torch.testing.assert_close(model.residuals(x, signal), model.standardise(x) - signal)

    rows = Rows.split(list(x))
    found = Estimates.of(model, rows, replace(rows, values=codes.flatten(0, 1).float()))
    slopes = model.instruments.linear[0, :, :2] * (model.scale / law.scale[0, 0])[:, None]
    exact = (slopes.T @ slopes).inverse()
    for error in found.error, (found.codes.values - codes.flatten(0, 1)).T.cov():
        torch.testing.assert_close(error, exact, atol=0.15 * exact.max().item(), rtol=0)


def test_a_missing_value_drops_out_of_the_density():
    model, signal = linear_instruments(Switch(), 2), torch.randn(2, 5, 2).double()
    law = model.readings_of(signal)
    x = law.sample()
    first = Switch().log_prob(x, law.signal, law.scale)[..., 0]
    x[..., 1] = torch.nan
    torch.testing.assert_close(law.log_prob(x), first)
    assert not model.residuals(x, signal)[..., 1].any()


@pytest.fixture
def switches():
    envs = pyro_crl.simulate(n_columns=40, rows=150, mixing="linear", measurement_noise=0.5).envs
    middle = np.median(np.concatenate(list(envs.values())), 0)
    return [np.where(x > middle, 0.7, 0.1) for x in envs.values()]


def test_a_fit_keeps_the_law_and_opens_with_it_or_without(switches, hasty, tmp_path):
    switches[1][0, 0] = np.nan
    post = hasty(switches, n_latents=2, noise=Switch(), mechanisms="linear")
    assert post.noise and "Measurement noise: modelled, by Switch" in str(post)
    assert set(np.unique(post.sample(50)[0])) == {0.1, 0.7}

    post.save(tmp_path / "fit")
    bare = pyro_crl.load(tmp_path / "fit")
    assert str(bare) == str(post) and np.array_equal(bare.transform(switches[2]), post.transform(switches[2]))
    with pytest.raises(ValueError, match=r"load\(path, noise=Switch"):
        bare.sample(5)
    with pytest.raises(ValueError, match="a class Switch"):
        pyro_crl.load(tmp_path / "fit", noise=Normal())
    bare.save(tmp_path / "again")
    whole = pyro_crl.load(tmp_path / "again", noise=Switch())
    assert np.array_equal(whole.log_prob(switches[0][:9], 0), post.log_prob(switches[0][:9], 0))


class Summed(Normal):
    def log_prob(self, x, signal, scale):
        return super().log_prob(x, signal, scale).sum(-1)


class Underflowing(Normal):
    def log_prob(self, x, signal, scale):
        return (super().log_prob(x, signal, scale) - 1000).exp().log()


class Mismatched(Normal):
    def sample(self, signal, scale):
        return super().sample(signal, scale).clamp(0.1, 0.7)


class Unscaled(Normal):
    def log_prob(self, x, signal, scale):
        return -((x - signal) / scale).square() / 2


def test_a_law_must_allow_for_a_heap(hasty):
    envs = [
        x.clip(max=0.1) for x in pyro_crl.simulate(n_columns=5, rows=200, measurement_noise=0.3).envs.values()
    ]
    with pytest.raises(ValueError, match="often reads exactly 0.1, which Normal never draws"):
        hasty(envs, noise=Normal())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"noise": Normal}, "an instance of a Noise"),
        ({"noise": Summed()}, "must each return a tensor of that shape"),
        ({"noise": Underflowing()}, "not finite for the value"),
        ({"noise": Mismatched()}, "does not draw from the law"),
        ({"noise": Unscaled()}, "all of its terms"),
        ({"noise": Normal(), "counts": True}, "no place for counts=True"),
        ({"noise": Normal(), "covariates": ["batch"]}, "Leave out those"),
    ],
)
def test_a_mistake_is_named_before_any_fitting(given, message, switches, monkeypatch):
    monkeypatch.delattr("pyro_crl._inference.fit.run_steps")
    with pytest.raises(ValueError, match=message):
        pyro_crl.infer(switches, **given)
