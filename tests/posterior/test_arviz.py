"""These run on ArviZ 0.23 and, through .ci/arviz_1, on 1.x."""

import arviz
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import pyro_crl

OLD = arviz.__version__.startswith("0.")
GROUPS = ("posterior", "posterior_predictive", "observed_data", "log_likelihood")


@pytest.fixture(scope="module")
def data(post):
    return post.to_arviz()


def test_chains_are_aligned(frames, truth):
    # Draws without the edge count in a chain's mean weight, and a quick fit's second chain can have many.
    post = pyro_crl.infer(frames, observational="control", progress=False, device="cpu")
    data = post.to_arviz()
    draws = data.posterior
    assert np.array_equal(draws["edges"], draws["weights"] != 0)
    cause, effect, _ = post.edges().iloc[0]
    weight = draws["weights"].sel(cause=cause, effect=effect).mean("draw").to_numpy()
    z = truth.latents[0]
    # The truth's weight is positive, and only its cause was pushed down, so only that latent is flipped.
    assert weight == pytest.approx([-np.corrcoef(z.T)[0, 1]] * 2, abs=0.06) and weight[0] != weight[1]
    means = [post.latents[name][:, i].mean() for i, name in enumerate(post.latent_names)]
    assert draws["intervened_mean"].mean("draw")[0].sum("environment").to_numpy() == pytest.approx(
        means, abs=0.02
    )
    others = draws["intervened_mean"].mean("draw")[1:].sum("environment").to_numpy()
    assert abs(others - means).max() < 0.2 and abs(others - means).min() > 0
    assert np.isfinite(arviz.summary(data, var_names=["noise_scale"]).r_hat.astype(float)).all()


def test_draws_follow_the_posterior(wide):
    post = wide[1]
    draws = post.to_arviz().posterior
    assert draws["edges"].mean(("chain", "draw")).to_numpy() == pytest.approx(post.edge_probs, abs=0.04)
    assert np.array_equal(draws["edges"], post.graphs[draws["graph"]])
    assert draws["targets"].mean(("chain", "draw")).to_numpy() == pytest.approx(post.target_probs, abs=0.04)


def test_the_observed_rows_are_the_users_and_their_likelihood_is_log_prob(data, post, frames):
    assert data["observed_data"]["column"].to_numpy().tolist() == ["u", "v"]
    for name, frame in frames.items():
        x = data["observed_data"]["x"].sel(environment=name).to_numpy()
        assert np.isin(x, frame.to_numpy()).all()
        scores = data["log_likelihood"]["x"].sel(environment=name)
        best = scores.where(data["posterior"]["graph"] == 0)  # log_prob takes the most probable graph
        assert best.mean(("chain", "draw")).to_numpy() == pytest.approx(post.log_prob(x, name), abs=0.05)
        assert (scores.std("draw") > 0).all()


def test_predictive_rows_are_like_those_of_their_environment(data, frames):
    for name, frame in frames.items():
        for column, values in frame.items():
            drawn = data["posterior_predictive"]["x"].sel(environment=name, column=column).to_numpy()
            assert stats.ks_2samp(drawn.ravel(), values).statistic < 0.06


def test_leave_one_out_has_the_draws_that_it_expects(data):
    assert {data[group].sizes["draw"] for group in GROUPS if group != "observed_data"} == {1000}
    own, independent = (getattr(arviz.loo(data, reff=reff), "p_loo" if OLD else "p") for reff in (None, 1.0))
    assert own == pytest.approx(independent, abs=0.02)
    one = data.sel(column="u")
    pit = arviz.loo_pit(one, y="x") if OLD else arviz.loo_pit(one)["x"]
    assert stats.kstest(np.ravel(pit), "uniform").pvalue > 0.001


def test_very_many_values_take_fewer_draws_in_every_group(wide, monkeypatch):
    monkeypatch.setattr("pyro_crl._posterior.draws.PREDICTED_VALUES", 2 * 70 * 4 * 2 * 6)
    data = wide[1].to_arviz()
    assert {data[group].sizes["draw"] for group in GROUPS if group != "observed_data"} == {70}


def test_netcdf_keeps_everything(data, tmp_path):
    data.to_netcdf(str(tmp_path / "fit.nc"))
    back = arviz.from_netcdf(str(tmp_path / "fit.nc"))
    for group in GROUPS:
        assert set(back[group].data_vars) == set(data[group].data_vars)
        assert all(back[group][name].equals(data[group][name]) for name in data[group].data_vars)


@pytest.mark.parametrize("plot", ["trace", "forest", "rank"])
def test_plots_show_the_users_names(plot, data, words):
    getattr(arviz, f"plot_{plot}")(
        data, var_names=["noise_scale"], **{"compact": False} if OLD and plot == "trace" else {}
    )
    assert all(name in " ".join(words(pyplot.gcf())) for name in ("noise_scale", "drug", "heat"))


def test_the_predictive_plot_has_a_panel_for_each_environment_and_column(data, words):
    if OLD:
        arviz.plot_ppc(data, flatten=["row"], num_pp_samples=5)
    else:
        arviz.plot_ppc_dist(data, cols=["environment", "column"], num_samples=5)
    assert len([text for text in words(pyplot.gcf()) if "control" in text]) == 2


def test_a_tight_intervention_keeps_the_guides_scale(exact, rng):
    latents = [rng.normal(size=(1000, 2)) * scales for scales in ([1, 1], [0.05, 1], [1, 1])]
    post = exact(latents, np.zeros((2, 2), bool), np.eye(3, 2, -1, dtype=bool))
    scale = post.to_arviz().posterior["intervened_scale"].sel(environment=1, latent="a").median().item()
    assert scale == pytest.approx(np.sqrt(latents[1][:, 0].var() + 0.2 / 1000), rel=0.03)


def test_curved_mechanisms_give_their_linear_part(hasty, truth):
    draws = hasty(truth.envs, mechanisms="flow").to_arviz().posterior
    assert (draws["noise_scale"] > 0).all() and np.isfinite(draws["intervened_mean"]).all()
    assert np.array_equal(draws["edges"], draws["weights"] != 0)
