"""Small screens of counts, from the table to everything that a posterior offers."""

import logging

import numpy as np
import pandas as pd
import pyro
import pytest
import scipy.sparse
import torch
from scipy.stats import mannwhitneyu

import pyro_crl
from pyro_crl import metrics
from pyro_crl._inference import fit

pytestmark = pytest.mark.filterwarnings("ignore:Failed")

# Two controls, two guides on each latent, and two that only lower a gene.
TARGETS = np.array([-1, -1, 0, 0, 1, 1, -1, -1])[:, None] == np.arange(2)
GIVEN = {"env_column": "environment", "observational": [0, 1], "covariates": ["batch"]}
QUICKLY = {"effort": "quick", "progress": False, "device": "cpu"}


def simulated(targets=TARGETS, **changes):
    usual = {"n_columns": 80, "rows": 250, "depth": 2000, "escape": 0.3, "batches": 2, "background": 2}
    usual |= {"weights": [[0, 1.0], [0, 0]], "intervened_means": [-3.5, 3.5], "mixing": "linear", "seed": 1}
    return pyro_crl.simulate(2, targets=targets, **usual | changes)


@pytest.fixture(scope="module")
def truth():
    return simulated()


@pytest.fixture(scope="module")
def cells(truth):
    """Guides 6 and 7 each knock a well expressed gene down to a tenth."""
    frame, rng = truth.to_frame(), np.random.default_rng(0)
    for guide, gene in zip((6, 7), frame.filter(like="x").mean().nlargest(10).index[-2:], strict=True):
        rows = frame.environment == guide
        frame.loc[rows, gene] = rng.binomial(frame.loc[rows, gene].astype(int), 0.1)
        frame.attrs[guide] = gene
    return frame


@pytest.fixture(scope="module")
def screen(cells):
    return pyro_crl.infer(cells, **GIVEN, **QUICKLY)


@pytest.fixture(scope="module")
def idle(cells):
    return pyro_crl.infer(cells[~cells.environment.between(2, 5)], **GIVEN, **QUICKLY)


def test_guides_find_their_latents_and_background_makes_none(screen, truth):
    assert screen.latent_names == [2, 4]
    assert np.abs(screen.target_probs - TARGETS).max() < 0.05
    assert metrics.mcc(screen.latents, truth.latents) > 0.95
    assert screen.edge_probs[0, 1] > 0.9
    assert screen.counts
    assert "negative binomial" in screen.summary()
    assert "no experiment targets: 2" in screen.summary()
    assert screen.check().ok


def test_rows_that_escape_are_told_apart(screen, truth):
    assert list(screen.perturbed) == screen.environments
    assert not screen.perturbed[0].any()
    assert not screen.perturbed[1].any()
    for e in (2, 3, 4, 5):
        p, true = screen.perturbed[e], truth.perturbed[e]
        assert p.mean() == pytest.approx(true.mean(), abs=0.08)
        assert mannwhitneyu(p[true], p[~true]).statistic / true.sum() / (~true).sum() > 0.9


def test_a_screen_without_a_latent_says_so_and_keeps_its_direct_effects(idle, cells):
    assert idle.latent_names == []
    assert idle.latents[6].shape == (250, 0)
    assert idle.summary().startswith("No latent was found")
    assert f"6 ({cells.attrs[6]} -3." in idle.summary()
    assert idle.perturbed[6].mean() > 0.8
    own = idle.effects().set_index(["environment", "column"]).loc[6, cells.attrs[6]]
    assert own.low < np.log2(0.1) + 0.2 and own.high < -2.8
    assert idle.suggest().empty
    assert idle.links().empty
    assert idle.edges().empty
    assert idle.influence().empty


def test_a_gene_that_is_switched_on_has_one_effect_everywhere(cells, rng, tmp_path):
    table = cells[cells.environment.isin([0, 1, 2, 3, 6])].replace({"environment": {1: "null"}})
    table["on"] = rng.poisson(20 * (table.environment == 6))
    post = pyro_crl.infer(table, **GIVEN | {"observational": 0}, **QUICKLY)
    on = post.effects().query("column == 'on'").set_index("environment")
    # The control has none in 250 cells, which counts as half of one.
    assert on.effect[6] == pytest.approx(np.log2(20 * 250 / 0.5), abs=0.7) and on.low[6] > 8
    assert on.loc["null", ["effect", "low", "high"]].tolist() == [0, 0, 0]
    assert post.latent_names == [2] and not post.perturbed["null"].any() and post.perturbed[6].mean() > 0.95
    assert post.sample(500, env=6, seed=0)[0][:, -1].mean() == pytest.approx(20, rel=0.2)
    post.report(tmp_path / "report.html")
    assert f"6 (on {on.effect[6]:+.2f}" in post.summary() and "null (" not in post.summary()
    assert f"on ({on.effect[6]:+.2f})" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"depth": None, "measurement_noise": 1.0},
        {"depth": None, "measurement_noise": 0.3, "n_columns": 8, "background": 0, "escape": 0},
        {"depth": None, "n_columns": 2, "background": 0, "escape": 0},
    ],
    ids=["counts", "continuous screen", "noisy", "noiseless"],
)
def test_an_unlabelled_sum_is_left_out_and_a_mean_does_no_harm(kind):
    table = simulated(TARGETS[1:6], batches=1, **kind).to_frame()
    summaries = table[table.environment == 1].agg(["sum", "mean"]).assign(environment=1)
    plain, post = (
        pyro_crl.infer(x, env_column="environment", **QUICKLY)
        for x in (table, pd.concat([table, summaries], ignore_index=True))
    )
    assert post.counts == plain.counts and "as outliers" in post.summary()
    assert post._record.notes.rows_left_out >= 1 and len(post.latents[1]) == 252
    assert np.abs(post.target_probs - TARGETS[1:6]).max() < 0.05
    assert np.abs(post.effects().effect - plain.effects().effect).quantile(0.99) < 0.05


def test_a_screen_that_diverges_is_retried_and_then_raises(cells, monkeypatch):
    rates, finish = [], fit.finish_screen

    def spoilt(request, screening, stage):
        rates.append(stage.rate)
        found = finish(request, screening, stage)
        found.result.program.model._observation.reduction.loadings[0, 0] = torch.nan
        return found

    monkeypatch.setattr(fit, "finish_screen", spoilt)
    with pytest.raises(RuntimeError, match="diverged 3 times"):
        pyro_crl.infer(
            cells[cells.environment < 2], env_column="environment", covariates=["batch"], **QUICKLY
        )
    assert rates == list(fit.RATES)


@pytest.mark.parametrize("name", ["screen", "idle"])
def test_no_rows_have_no_latents(name, request, cells):
    post = request.getfixturevalue(name)
    assert post.transform(cells[:0]).shape == (0, len(post.latent_names))
    assert post.log_prob(cells[:0], 6).shape == (0,)


@pytest.mark.parametrize("name", ["screen", "idle"])
def test_a_saved_screen_opens_whole(name, request, cells, tmp_path):
    post = request.getfixturevalue(name)
    post.save(tmp_path / "fit")
    again = pyro_crl.load(tmp_path / "fit")
    assert again.summary() == post.summary()
    assert np.array_equal(again.perturbed[6], post.perturbed[6])
    assert np.array_equal(again.transform(cells[:20]), post.transform(cells[:20]))
    assert np.array_equal(again.log_prob(cells[:20], 6), post.log_prob(cells[:20], 6))
    assert np.array_equal(again.sample(5, env=6, seed=0)[0], post.sample(5, env=6, seed=0)[0])


@pytest.mark.parametrize("name", ["screen", "idle"])
def test_a_screen_can_be_shown(name, request, cells, tmp_path, words):
    post = request.getfixturevalue(name)
    post.report(tmp_path / "report.html")
    assert "negative binomial" in (tmp_path / "report.html").read_text()
    assert "<div>" in post._repr_html_()
    for plot in sorted({*pyro_crl.plot.__all__} - {"changes", "strips"}):  # those are of images
        assert words(getattr(pyro_crl.plot, plot)(post).figure)
    assert post.to_frame().shape[1] == post.loadings().shape[1] + 1 == len(post.attribute(cells[:50])) + 1
    draws = post.to_arviz()
    assert draws["posterior_predictive"]["x"].shape[-1] == 80
    assert np.isfinite(draws["log_likelihood"]["x"]).all()


def test_new_rows_get_the_fitted_latents_and_may_lack_values(screen, cells, rng):
    rows = cells[cells.environment == 2]
    assert screen.transform(rows, 2) == pytest.approx(screen.latents[2])
    genes = rows.filter(like="x")
    gappy = genes.mask(rng.random(genes.shape) < 0.2).assign(batch=rows.batch)
    assert metrics.mcc(screen.transform(gappy), screen.latents[2]) > 0.97
    assert np.abs((screen.transform(gappy) - screen.latents[2]).mean(0)).max() < 0.1


def test_drawn_rows_are_like_the_measured_ones(screen, cells):
    drawn, _ = screen.sample(4000, env=2, seed=0)
    real, usual = (cells[cells.environment == e].filter(like="x").to_numpy() for e in (2, 0))
    assert np.array_equal(drawn, drawn.round())
    errors = [np.abs(np.log(drawn.mean(0) / x.mean(0))).mean() for x in (real, usual)]
    assert errors[0] < 0.3 * errors[1]


def test_rows_are_likeliest_in_their_own_environment_and_their_change_is_attributed(screen, cells):
    rows = cells[cells.environment == 4]
    assert screen.log_prob(rows, 4).mean() > max(screen.log_prob(rows, e).mean() for e in (0, 2)) + 0.5
    assert screen.attribute(rows).round().tolist() == [0, 1]


def test_the_fitted_program_simulates_and_scores_counts(screen):
    with torch.no_grad():
        trace = pyro.poutine.trace(screen.model).get_trace(rows=5)
        assert {"perturbed", "code", "background"} <= set(trace.nodes)
        x = trace.nodes["x"]["value"]
        assert x.shape == (8, 5, 80)
        loss = pyro.infer.TraceEnum_ELBO(max_plate_nesting=2).loss(screen.model, screen.guide, x)
    assert np.isfinite(loss)


@pytest.mark.slow
def test_a_sparse_layer_with_size_factors_gives_the_same_targets(cells, truth, caplog, monkeypatch):
    anndata = pytest.importorskip("anndata")
    genes = cells.filter(like="x")
    obs = cells[["environment", "batch"]].assign(size=genes.sum(axis=1) * 1e-7).rename(index=str)
    layers = {"raw": scipy.sparse.csr_matrix(genes.to_numpy(np.float32))}
    adata = anndata.AnnData(np.log1p(genes.to_numpy()), obs, layers=layers)
    densified, toarray = [], scipy.sparse.csr_matrix.toarray
    monkeypatch.setattr(
        scipy.sparse.csr_matrix, "toarray", lambda x: densified.append(x.shape[0]) or toarray(x)
    )
    with caplog.at_level(logging.INFO, "pyro_crl"):
        post = pyro_crl.infer(adata, **GIVEN, layer="raw", size_column="size", **QUICKLY)
    assert max(densified) <= 250
    assert "2: 2, 3" in caplog.text
    assert np.abs(post.target_probs - TARGETS).max() < 0.05
    assert metrics.mcc(post.latents, truth.latents) > 0.95
    assert post.transform(adata[:250], 0) == pytest.approx(post.latents[0])


@pytest.mark.slow
def test_a_given_number_of_latents_keeps_an_untargeted_one(cells):
    post = pyro_crl.infer(cells[~cells.environment.isin([4, 5])], **GIVEN, n_latents=2, **QUICKLY)
    assert post.latent_names == [2, "latent_1"]
    assert "No experiment targets latent 'latent_1'" in str(post.check())


@pytest.mark.slow
@pytest.mark.parametrize(
    "known", [{"targets": {3: "a", 5: "b"}}, {"pairs": [(2, 3)], "interventions": "soft"}], ids=str
)
def test_what_is_known_carries_over_to_counts(cells, known):
    post = pyro_crl.infer(cells, **GIVEN, **known, **QUICKLY)
    assert post.latent_names == (["a", "b"] if "targets" in known else [2, 4])
    assert np.abs(post.target_probs - TARGETS).max() < 0.05


@pytest.mark.slow
def test_guides_that_change_only_a_variance_have_their_latent():
    truth = simulated(intervened_means=[-3.5, 0], intervened_scales=[1, 3], escape=0, rows=400)
    post = pyro_crl.infer(truth.to_frame(), **GIVEN, **QUICKLY)
    assert np.abs(post.target_probs - TARGETS).max() < 0.1
    assert metrics.mcc(post.latents, truth.latents) > 0.9


@pytest.mark.slow
def test_a_guide_may_have_two_targets():
    targets = np.vstack([TARGETS, [True, True]])
    post = pyro_crl.infer(simulated(targets).to_frame(), **GIVEN, max_targets=2, **QUICKLY)
    assert np.array_equal(post.target_probs.round(), targets) and post.target_probs[-1].min() > 0.9


@pytest.mark.slow
def test_continuous_columns_have_background_direct_effects_and_gaps_too():
    truth = simulated(depth=None, measurement_noise=1.0, direct_effects=1, missing=0.1)
    frame = truth.to_frame()
    post = pyro_crl.infer(frame[frame.environment != 1], **GIVEN | {"observational": 0}, **QUICKLY)
    assert not post.counts
    assert np.abs(post.target_probs - np.delete(TARGETS, 1, 0)).max() < 0.05
    assert post.perturbed[2].mean() == pytest.approx(0.7, abs=0.1)


@pytest.mark.slow
def test_a_common_cause_that_no_guide_targets_is_background_and_fakes_no_link():
    targets = np.array([-1, -1, 0, 0, 0, 1, 1, 1])[:, None] == np.arange(3)
    truth = pyro_crl.simulate(
        3,
        targets=targets,
        weights=[[0, 0, 0], [0, 0, 0], [1.0, -1.0, 0]],
        intervened_means=2.5,
        **{
            "n_columns": 150,
            "rows": 400,
            "depth": 3000,
            "escape": 0.3,
            "batches": 2,
            "mixing": "warp",
            "seed": 1,
        },
    )
    post = pyro_crl.infer(truth.to_frame(), **GIVEN, progress=False, device="cpu")
    assert post.latent_names == [2, 5] and post.model.graphs.shape[-1] > 2
    assert metrics.mcc(post.latents, {e: z[:, :2] for e, z in truth.latents.items()}) > 0.95
    assert post.links().probability[0] < 0.5
    assert post.transform(truth.to_frame()[:5]).shape == (5, 2) and len(post.effects()) == 6 * 150


@pytest.mark.slow
@pytest.mark.parametrize("named", [True, False])
def test_wells_give_no_idle_guide_a_latent(named):
    table = simulated(TARGETS[1:], batches=1, replicates=2, escape=0, n_columns=60).to_frame()
    given = {"replicates": "replicate"} if named else {"columns": list(table.filter(like="x"))}
    post = pyro_crl.infer(table, env_column="environment", **given, **QUICKLY)
    assert np.abs(post.target_probs - TARGETS[1:]).max() < 0.2
    assert ("Replicates: 'replicate'" in post.summary()) == named
    assert post.transform(table.filter(like="x")[:5]).shape == (5, 2)


@pytest.mark.slow
def test_experiments_of_two_rows_find_their_latents(tmp_path):
    targets = np.repeat([-1, 0, 1, -1], [1, 3, 3, 2])[:, None] == np.arange(2)
    truth = simulated(targets, depth=None, measurement_noise=1.0, batches=1, escape=0, intervened_means=6)
    post = pyro_crl.infer({e: x[: 2 if e else None] for e, x in truth.envs.items()}, **QUICKLY)
    assert np.array_equal(post.target_probs.round(), targets)
    post.report(tmp_path / "report.html")
    assert np.isfinite(post.effects()[["effect", "low", "high"]]).all(axis=None)


@pytest.mark.parametrize(
    ("columns", "given", "message"),
    [
        (8, {}, "replicates= is for a screen"),
        (40, {"noise": False}, "no place for noise=False"),
        (40, {"encoder": torch.nn.Identity()}, "Leave out .* replicates="),
        (40, {"replicates": "well"}, "'well'"),
    ],
)
def test_replicates_that_cannot_be_used_are_refused_by_name(columns, given, message):
    table = simulated(
        depth=None, measurement_noise=1.0, n_columns=columns, batches=1, replicates=2
    ).to_frame()
    with pytest.raises(ValueError, match=message):
        pyro_crl.infer(table, env_column="environment", **{"replicates": "replicate"} | given, **QUICKLY)
