"""Whole fits of noisy rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import pyro_crl
from models.scores import tunnel
from pyro_crl import metrics
from pyro_crl._inference.experiments import Experiments
from pyro_crl._inference.initialise.covariates import covariate_effects
from pyro_crl._inference.rows import Rows

CLAMP = 1234.5


def spoiled(truth, rng):
    """Uneven, heavy-tailed noise that grows with the signal; a column of noise alone; and a clamped one."""
    x = np.stack(list(truth.envs.values()))
    x = (x - x.mean((0, 1))) / x.std((0, 1))
    x += rng.uniform(0.05, 0.2, x.shape[-1]) * np.exp(0.3 * x) * rng.standard_t(4, x.shape)
    x = np.concatenate([100 * x + 500, rng.normal(size=(*x.shape[:2], 1))], -1)
    x[1, :, 0] = CLAMP
    return list(x)


@pytest.fixture(scope="module")
def noisy():
    truth = pyro_crl.simulate(n_columns=8, rows=1000, weights=[[0, 1.2], [0, 0]], seed=2)
    envs = spoiled(truth, np.random.default_rng(0))
    return truth, envs, pyro_crl.infer(envs, n_latents=2, effort="quick", mechanisms="linear", progress=False)


def test_the_latents_and_the_graph_are_found(noisy):
    truth, _, post = noisy
    assert (
        post.noise and "Measurement noise: modelled, as the data" in str(post) and "% measured" in str(post)
    )
    assert metrics.mcc(post.latents, truth.latents) > 0.93
    assert metrics.shd(post.map_graph, truth.graph, metrics.match(post.latents, truth.latents)) == 0
    assert post.latents[0].std(0) == pytest.approx(1, abs=0.02)


def test_a_column_of_noise_alone_has_no_loading(noisy):
    strongest = noisy[2].loadings().abs().max(axis=1)
    assert strongest[8] < 0.1 and strongest[:8].median() > 0.5


def test_log_prob_is_the_integral_over_the_codes(noisy):
    _, envs, post = noisy
    model, first = post.model, torch.tensor(0)
    centre = post.guide._mechanisms.centre(first[None, None], torch.ones(1, 1, dtype=torch.long))
    latents = model._mechanisms.latents(centre, model.graphs[:1, None], model.targets[1, None, :1])
    axis = torch.linspace(-4, 4, 300).double()
    codes = torch.cartesian_prod(axis, axis)[None]
    with torch.no_grad():
        z, log_det = model._observation.mixing.unmix(codes, first, 1)
        prior = latents.log_prob(z) + log_det
        readings = model._observation.reduction.readings(codes, slice(1, 2))
        joint = torch.stack([prior + readings.log_prob(row) for row in torch.tensor(envs[1][:20])])
    exact = joint.flatten(1).logsumexp(1) + 2 * (axis[1] - axis[0]).log()
    assert np.abs(post.log_prob(envs[1][:20], 1) - exact.numpy()).mean() < 0.15
    assert post.log_prob(envs[2], 2).mean() > post.log_prob(envs[2], 0).mean() + 0.5


def test_the_pyro_pair_scores_and_simulates_rows_in_the_users_units(noisy):
    _, envs, post = noisy
    x, elbo = torch.tensor(np.stack(envs)), pyro.infer.TraceEnum_ELBO(max_plate_nesting=2)
    likelihood = np.mean([post.log_prob(rows, e) for e, rows in enumerate(envs)])
    for arguments in (x,), (x[:, :500], torch.full((3,), 1000)):
        assert likelihood - 1 < -elbo.loss(post.model, post.guide, *arguments) / 3000 < likelihood + 0.15

    draw = pyro.poutine.trace(post.guide).get_trace()
    new = pyro.poutine.replay(post.model, trace=draw)(rows=1000).numpy()
    assert new[1, :, 0] == pytest.approx(CLAMP)
    assert np.abs(np.median(new, 1) - np.median(envs, 1)).max() < 60


def test_noisy_rows_are_sampled_with_their_noise_and_clamps(noisy):
    _, envs, post = noisy
    assert post.sample(50, env=1)[0][:, 0] == pytest.approx(CLAMP)
    x = post.sample(2000, seed=0)[0]
    assert x[:, 8].std() == pytest.approx(1, abs=0.15) and x[:, 0].std() > 10
    assert post.check().ok


def test_a_change_is_attributed_through_the_noise(noisy):
    _, envs, post = noisy
    for e in (1, 2):
        changed = post.attribute(envs[e][:500])
        assert changed[e] > 0.95 and changed[3 - e] < 0.5


def test_a_noisy_fit_opens_whole(noisy, tmp_path):
    _, envs, post = noisy
    post.save(tmp_path / "fit")
    loaded = pyro_crl.load(tmp_path / "fit")
    assert str(loaded) == str(post) and loaded.loadings().equals(post.loadings())
    assert np.array_equal(loaded.transform(envs[1]), post.latents[1])
    assert np.array_equal(loaded.log_prob(envs[0][:50], 0), post.log_prob(envs[0][:50], 0))
    assert loaded.to_arviz().posterior.sizes["latent"] == 2


@pytest.mark.parametrize(("n", "columns", "mechanisms"), [(1, 3, "auto"), (2, 2, "flow"), (2, 400, "linear")])
def test_noise_can_be_asked_for(n, columns, mechanisms, hasty):
    envs = pyro_crl.simulate(n, n_columns=columns, rows=100, measurement_noise=0.2).envs
    post = hasty(envs, n_latents=n, noise=True, mechanisms=mechanisms)
    assert "modelled, as given" in str(post) and post.loadings().shape == (columns, n)
    assert np.isfinite(post.log_prob(envs[0], 0)).all()


def test_an_environment_whose_rows_all_pass_for_outliers_still_has_effects(truth, hasty, monkeypatch):
    of = Experiments.of

    def all_outliers(*arguments):
        return replace(of(*arguments), outliers=arguments[-1].environment == 1)

    monkeypatch.setattr(Experiments, "of", all_outliers)
    post = hasty(truth.envs, n_latents=2, mechanisms="linear")
    effects = post.effects()
    assert "outliers: 1,500 rows" in str(post)
    assert np.isfinite(effects[effects.environment == 1][["low", "high"]].to_numpy()).sum() == 4


def test_loadings_are_the_slopes_of_a_linear_mixing_despite_a_wild_row(truth):
    mixing = np.array([[1.0, 0.0, -300.0], [0.5, 2.0, 100.0]])
    envs = [pd.DataFrame(z @ mixing, columns=["u", "v", "w"]) for z in truth.latents.values()]
    envs[0].iloc[0] *= 1e6
    post = pyro_crl.infer(envs, effort="quick", mechanisms="linear", progress=False)
    x = envs[0][1:]
    slopes = np.linalg.lstsq(post.latents[0][1:], (x - x.mean()) / x.std(), rcond=None)[0]
    assert not post.noise and post.loadings().index.tolist() == ["u", "v", "w"]
    assert post.loadings().to_numpy() == pytest.approx(slopes.T, abs=0.1)


@pytest.mark.slow
def test_experiments_that_share_a_target_add_no_latent():
    targets = np.eye(3, 2, dtype=bool)[[2, 0, 0, 1, 1, 0]]
    means = np.array([0, 2, -2, 2, -1.5, 3])[:, None] * targets
    truth = pyro_crl.simulate(
        n_columns=12, rows=2000, targets=targets, intervened_means=means, measurement_noise=0.3, seed=4
    )
    post = pyro_crl.infer(truth.envs, mechanisms="linear", effort="quick", progress=False)
    assert post.noise and post.latent_names == [1, 3]
    assert np.array_equal(post.target_probs > 0.5, targets)


def test_clipping_does_not_flatten_a_covariates_effect(rng):
    design = torch.as_tensor(rng.normal(size=(6000, 1)))
    x = torch.as_tensor(rng.normal(size=(6000, 3))) + design * torch.tensor([1.0, -1.0, 0.5])
    x[3000:] += 1
    x[:, :2].clamp_(-1.0, 0.8)
    found = covariate_effects(Rows.split(list(x.chunk(2))), design)
    assert found[0].tolist() == pytest.approx([1, -1, 0.5], abs=0.1)


def test_clipped_columns_are_fitted_as_censored_and_open_so(hasty, tmp_path):
    envs = list(pyro_crl.simulate(n_columns=6, rows=200, measurement_noise=0.3).envs.values())
    limit = np.median(envs[0][:, 0])
    for x in envs:
        x[:, 0] = x[:, 0].clip(max=limit)
    envs[1][:, 0] = limit
    post = hasty(envs, n_latents=2, noise=True, mechanisms="linear")
    post.save(tmp_path / "fit")
    loaded = pyro_crl.load(tmp_path / "fit")
    drawn = loaded.sample(500, seed=0)[0][:, 0]
    assert drawn.max() == limit and 0.2 < (drawn == limit).mean() < 0.8
    assert np.array_equal(loaded.log_prob(envs[1][:20], 1), post.log_prob(envs[1][:20], 1))
    assert "fitted as censored: 0" in str(loaded)


def test_a_heap_in_as_many_columns_as_latents_is_no_link():
    truth = pyro_crl.simulate(rows=1500, weights=np.zeros((2, 2)), seed=1)
    limits = np.quantile(np.concatenate(list(truth.envs.values())), 0.9, 0)
    with pytest.warns(UserWarning, match="Failed"):
        post = pyro_crl.infer([x.clip(max=limits) for x in truth.envs.values()], progress=False)
    assert post.edge_probs.sum() < 0.5 and metrics.mcc(post.latents, truth.latents) > 0.94


@pytest.mark.slow
@pytest.mark.parametrize("draw", [35_001, 35_005])
def test_a_link_that_levels_off_is_found_on_the_light_tunnel_and_no_other(draw, data_folder):
    result = tunnel.with_edge(draw, data_folder / "light_tunnel")
    assert result["distinct_targets"] == 5
    assert result["polarisers"] > 0.9 and result["other_link"] < 0.7
