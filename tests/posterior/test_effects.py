"""``effects``, ``loadings``, ``suggest`` and ``annotate``."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_crl import Posterior, simulate
from pyro_crl._posterior.effects import Line, effects
from pyro_crl._posterior.fitted import Fitted
from pyro_crl._posterior.responses import loadings, mixing_slopes
from pyro_crl._posterior.shifts import Shifts


def screen_of_shifts(rng, d=400):
    """A control, four guides on one latent, and twenty that do nothing, but that the last lowers column 0."""
    strengths, response = np.r_[0, 1, 1.5, 2, 2.5, np.zeros(20)], rng.normal(0, 0.2, d)
    true = np.outer(strengths, response)
    true[-1, 0] = -1
    observed = true + rng.normal(0, 0.1, true.shape) + rng.normal(0, 0.05, d)
    shifts = Shifts(
        observed, np.full(true.shape, 0.01), np.full(d, 0.0025), *np.zeros((2, d)), False, *np.ones((2, d))
    )
    line = Line(np.arange(1, 5), np.ones(4), strengths[1:5], np.zeros(4))
    return true, observed, effects(shifts, [line], [0], np.full(25, -1))


def test_guides_on_one_latent_share_strength_and_their_intervals_cover(rng):
    true, observed, (mean, low, high) = screen_of_shifts(rng)
    assert ((low <= true) & (true <= high))[1:5].mean() == pytest.approx(0.9, abs=0.035)
    assert np.std(mean[1:5] - true[1:5]) < 0.65 * np.std(observed[1:5] - true[1:5])


def test_guides_without_a_target_have_only_their_direct_effects(rng):
    _, _, (mean, low, high) = screen_of_shifts(rng)
    assert low[-1, 0] < -1 + 0.1 and high[-1, 0] < -0.6
    assert ((low > 0) | (high < 0))[5:].sum() <= 2 and np.abs(mean[5:-1]).mean() < 0.002


def test_every_estimate_lies_in_its_interval(rng):
    _, _, (estimate, low, high) = screen_of_shifts(rng)
    assert ((low <= estimate) & (estimate <= high)).all()


@pytest.mark.parametrize("batches", [1, 2])
def test_a_column_that_is_constant_in_the_control_is_in_units_of_its_spread_elsewhere(batches, hasty):
    truth = simulate(n_columns=8, rows=400, measurement_noise=0.3, batches=batches, mixing="linear")
    table = truth.to_frame()
    table["switched"] = 0.1 + (table.environment == 1) * (table.x0 - table.x0.min())
    spread = table.groupby("environment").switched.var().mean() ** 0.5
    post = hasty(table, env_column="environment", covariates=["batch"] if batches > 1 else None)
    effect = post.effects().set_index(["environment", "column"]).effect[1, "switched"]
    assert effect == pytest.approx((table.switched[table.environment == 1].mean() - 0.1) / spread, rel=0.1)
    assert post.loadings().abs().max(axis=None) < effect


def test_effects_are_in_the_controls_standard_deviations(post, frames):
    table, control = post.effects(), frames["control"]
    assert list(table) == ["environment", "column", "effect", "low", "high"]
    assert table.environment.tolist() == ["drug", "drug", "heat", "heat"]
    observed = np.concatenate([(frames[e].mean() - control.mean()) / control.std() for e in ("drug", "heat")])
    assert table.effect.to_numpy() == pytest.approx(observed, abs=0.05)
    assert (table.high - table.low).between(0.05, 0.4).all()


def test_a_fit_without_stored_effects_simulates_much_the_same(post):
    simulated = Posterior(replace(post._record, effects=None)).effects()
    assert simulated.effect.to_numpy() == pytest.approx(post.effects().effect, abs=0.15)


def test_a_loading_has_the_sign_of_the_experiments_range(exact, rng):
    """The column rises a little over the control's range, and falls far where the experiment takes the latent."""
    latents = [rng.normal(size=(2000, 1)), rng.normal(5, 1, (2000, 1))]
    post = exact(latents, np.zeros((1, 1), bool), [[False], [True]])
    post.model._observation.mix = lambda z, _: z - 0.5 * z.clamp(min=0) ** 2
    given = Fitted(post.model, post.guide), torch.tensor(latents[0]), latents, torch.ones(2, 2000)
    unit = Shifts(*np.zeros((5, 1)), False, *np.ones((2, 1)))
    assert mixing_slopes(*given)[0, 0] == pytest.approx(-1.55, abs=0.15)
    assert loadings(*given, np.array([[0], [-8.0]]), unit)[0, 0] == pytest.approx(-8 / 5, abs=0.03)


def with_draws(post, edges, weights):
    draws = post._record.program.draws
    shape = draws.weights.shape
    draws = replace(
        draws,
        edges=edges.expand(shape),
        weights=weights.expand(shape),
        curvature=torch.zeros(shape),
        noise_scale=torch.ones(shape[:-1]),
    )
    return Posterior(replace(post._record, program=replace(post._record.program, draws=draws)))


def test_the_suggested_latent_is_the_one_whose_parent_is_in_doubt(post):
    edges = torch.zeros(1000, 2, 2, dtype=torch.bool)
    edges[::2, 0, 1] = True
    doubtful = with_draws(post, edges, 2.0 * edges)
    table = doubtful.suggest()
    assert table.latent.tolist() == post.latent_names[::-1]
    assert table.gain.tolist() == pytest.approx([np.log(2), 0], abs=0.01)
    faint = with_draws(post, edges, 0.1 * edges)
    assert faint.suggest(rows=50).gain[0] < faint.suggest(rows=5000).gain[0] < np.log(2)
    with pytest.raises(ValueError, match="rows=0"):
        post.suggest(0)


@pytest.fixture
def adata(frames):
    table = pd.concat(frames.values()).sample(frac=0.5, random_state=0).assign(other=1.0)[["other", "v", "u"]]
    return pytest.importorskip("anndata").AnnData(table)


def test_annotate_matches_rows_and_columns_by_name_and_can_be_saved(post, adata, tmp_path):
    for _ in range(2):
        post.annotate(adata)
    expected = post.to_frame().loc[adata.obs_names]
    assert np.array_equal(adata.obsm["X_crl"], expected[post.latent_names])
    assert np.array_equal(adata.obs.latent_heat, expected.heat)
    assert adata.obs.perturbed.round().eq(expected.environment != "control").all()
    assert np.array_equal(adata.varm["crl_loadings"], post.loadings().reindex(adata.var_names, fill_value=0))
    adata.write_h5ad(tmp_path / "cells.h5ad")


def test_annotate_gives_keys_that_anndata_can_write(post, adata, tmp_path):
    Posterior(replace(post._record, latent_names=("10 mg/kg", "10 mg_kg"))).annotate(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    again = pytest.importorskip("anndata").read_h5ad(tmp_path / "cells.h5ad")
    assert list(again.obs) == ["latent_10 mg_kg", "latent_10 mg_kg_", "perturbed"]
    assert np.array_equal(again.obs.iloc[:, :2], again.obsm["X_crl"])
    assert list(again.uns["crl"]["latent_names"]) == ["10 mg/kg", "10 mg_kg"]


def test_annotate_loses_nothing_and_guesses_nothing(post, adata):
    adata.obs["perturbed"] = "mine"
    with pytest.raises(ValueError, match="'perturbed' of its own"):
        post.annotate(adata)
    assert list(adata.obs) == ["perturbed"] and "X_crl" not in adata.obsm
    del adata.obs["perturbed"]
    adata.obs_names = ["new", *adata.obs_names[1:]]
    with pytest.warns(UserWarning, match="1 rows.*transform.*NaN"):
        post.annotate(adata)
    assert adata.obs.perturbed.isna().tolist() == [True] + [False] * (adata.n_obs - 1)
    assert adata.obsm["X_crl"] == pytest.approx(post.transform(adata))
    adata.X = 2 * adata.X
    with pytest.warns(UserWarning, match="1 rows.*NaN in .obs.* 0, in .obsm"):
        post.annotate(adata)
    assert adata.obs.iloc[0].isna().all() and not adata.obsm["X_crl"][0].any()
    adata.obs_names = adata.obs_names + "-1"
    with pytest.raises(ValueError, match="None of the obs_names"):
        post.annotate(adata)
