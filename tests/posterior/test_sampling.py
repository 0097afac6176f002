import numpy as np
import pytest
import torch
from scipy.stats import kstest, norm, t

from pyro_crl import simulate
from pyro_crl._model.drift import Drift
from pyro_crl._model.sites import FittedValues

WEIGHTS = np.array([[0, 1.0, 0.5], [0, 0, -1.0], [0, 0, 0]])


def system(targets):
    truth = simulate(
        3, rows=20_000, weights=WEIGHTS, noise_scales=1, intervened_means=[2, -2, 3], targets=targets
    )
    return list(truth.latents.values())


@pytest.fixture
def known(exact):
    return exact(system(np.eye(4, 3, -1)), WEIGHTS != 0, np.eye(4, 3, -1))


@pytest.mark.parametrize(
    ("arguments", "targets"),
    [
        ({}, [0, 0, 0]),
        ({"env": 2}, [0, 1, 0]),
        ({"do": {"a": 1, "b": 2}}, [1, 1, 0]),
        ({"env": 3, "do": {"a": 1}}, [1, 0, 1]),
    ],
)
def test_samples_follow_the_system_under_unseen_interventions(arguments, targets, known):
    z, true = known.sample(20_000, seed=0, **arguments)[1], system([targets])[0]
    assert z.mean(0) == pytest.approx(true.mean(0), abs=0.06)
    assert np.cov(z.T) == pytest.approx(np.cov(true.T), abs=0.12)


def test_a_latent_is_held_at_a_quantile_and_only_its_descendants_move(known):
    z = known.sample(20_000, do={"b": 0.9}, seed=0)[1]
    value = norm.ppf(0.9) * 2**0.5
    assert np.ptp(z[:, 1]) == 0 and z.mean(0) == pytest.approx([0, value, -value], abs=0.06)


def test_rows_are_in_the_users_units_and_go_with_their_latents(post, frames):
    x, z = post.sample(2000, env="heat", seed=1)
    assert post.transform(x) == pytest.approx(z, abs=1e-4)
    assert np.abs((x < frames["heat"].median().to_numpy()).mean(0) - 0.5).max() < 0.06
    assert np.array_equal(x, post.sample(2000, env="heat", seed=1)[0])
    assert not np.array_equal(post.sample(5)[0], post.sample(5)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": 0}, "whole number"),
        ({"env": "cold"}, "No environment is named 'cold'"),
        ({"do": {"cold": 0.5}}, "No latent is named 'cold'"),
        ({"do": {"heat": 2.5}}, "quantile between 0 and 1"),
        ({"do": {"heat": [0.5]}}, "quantile between 0 and 1"),
        ({"do": ["heat"]}, "no mapping"),
    ],
)
def test_bad_arguments_are_named(arguments, message, post):
    with pytest.raises(ValueError, match=message):
        post.sample(**{"rows": 5} | arguments)


def test_borrowing_from_an_environment_that_leaves_the_latent_alone_warns(post):
    with pytest.warns(UserWarning, match="'drug' does not intervene on latent 'heat'"):
        post.sample(5, do={"heat": "drug"})


def test_new_rows_and_densities_have_the_fitted_tails(exact, rng):
    latents = [rng.normal(size=(50_000, 1)) + mean for mean in (0, 2)]
    post = exact(latents, np.zeros((1, 1), bool), np.eye(2, 1, -1))
    post.model._drift = Drift(post.model.targets[:, 0]).double()
    post.model._fitted = FittedValues({"tails": torch.tensor([np.log(30) / 3])})
    law, x = t(3, scale=3**-0.5), np.linspace(-6, 6, 9)[:, None]
    assert kstest(np.asarray(post.sample(20_000)[0]).ravel(), law.cdf).statistic < 0.02
    assert post.log_prob(x, 0) == pytest.approx(law.logpdf(x[:, 0]), abs=0.03)
