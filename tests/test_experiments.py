"""Whole fits of the layouts, mechanisms and prior knowledge that ``infer`` covers."""

import numpy as np
import pytest

import pyro_crl
from pyro_crl import infer, metrics, simulate

EYE = np.eye(3, 2, dtype=bool)  # row 2 targets nothing
EDGE = [[0, 1.2], [0, 0]]


def quick(envs, **arguments):
    return infer(envs, effort="quick", progress=False, **arguments)


def assert_right(post, truth, mcc=0.97):
    order = metrics.match(post.latents, truth.latents, method="spearman")
    assert metrics.shd(post.map_graph, truth.graph, order) == 0
    assert post.target_probs[:, order] == pytest.approx(truth.targets * 1.0, abs=0.1)
    assert metrics.mcc(post.latents, truth.latents, method="spearman") > mcc


@pytest.mark.slow
def test_two_drugs_at_three_doses_are_two_latents():
    means = np.array([0, 0, -1, 1, 2, -2, 3, -3])[:, None] * np.ones(2)
    targets = EYE[[2, 2, 1, 0, 0, 1, 0, 1]]
    truth = simulate(n_columns=6, rows=1500, weights=EDGE, targets=targets, intervened_means=means, seed=7)
    post = quick(truth.envs)
    assert_right(post, truth, 0.95)
    assert post.latent_names == [2, 3] and post.latents[2][:, 0].mean() > 0 < post.latents[3][:, 1].mean()
    assert "(none): 0, 1" in str(post) and "Theorem 4.1" in str(post) and "linear, chosen" in str(post)


@pytest.mark.slow
def test_pairs_need_no_observational_rows():
    means = np.array([-2, 2, 2, -1])[:, None] * np.ones(2)
    truth = simulate(rows=1500, weights=EDGE, targets=EYE[[0, 1, 0, 1]], intervened_means=means, seed=8)
    post = quick(truth.envs, observational=None, pairs=[(0, 2), (3, 1)])
    assert_right(post, truth)
    z = np.concatenate(list(post.latents.values()))
    assert z.mean(0) == pytest.approx(0, abs=1e-3) and z.var(0) == pytest.approx(1, abs=1e-3)
    assert "Theorem 4.3" in str(post)


@pytest.mark.slow
def test_interventions_on_the_variance_alone():
    truth = simulate(rows=3000, weights=EDGE, intervened_means=0, intervened_scales=[2.5, 0.5], seed=9)
    assert_right(quick(truth.envs), truth, 0.95)


def test_an_untargeted_latent_is_fitted_with_a_warning():
    truth = simulate(rows=1000, weights=EDGE, targets=EYE[[2, 0]], seed=10)
    with pytest.warns(
        UserWarning, match="No experiment targets latent 'latent_1'.*nor the graph is identified"
    ):
        post = quick(truth.envs, n_latents=2)
    assert post.latent_names == [1, "latent_1"] and str(post).startswith("Failed (coverage)")


@pytest.mark.parametrize(
    ("mechanisms", "n"),
    [("linear", 3), ("location_scale", 3), ("linear", 6), pytest.param("flow", 6, marks=pytest.mark.slow)],
)
def test_knowledge_is_obeyed_even_against_the_data(mechanisms, n, hasty):
    weights = np.zeros((n, n))
    weights[0, 1] = 2
    truth = simulate(n, rows=200, weights=weights, targets=np.eye(n + 1, n)[[n, 1, 0, 0, 2, *range(2, n)]])
    post = hasty(
        truth.envs,
        mechanisms=mechanisms,
        n_latents=n,
        targets={4: None, 5: "C", 3: "A", 2: "A", 1: "B"},
        edge_prior={("A", "B"): 0, ("C", "A"): 1},
    )
    assert post.latent_names[:3] == ["B", "A", "C"]
    assert post.target_probs[:6] == pytest.approx(np.eye(n + 1, n)[[n, 0, 1, 1, n, 2]])
    assert post.edge_probs[1, 0] == 0 and post.edge_probs[2, 1] == pytest.approx(1)
    assert post.graphs[:, 2, 1].all() and not post.graphs[:, 1, 0].any()


def test_beyond_five_latents_the_marginals_hold_the_unlisted_graphs(hasty):
    post = hasty(simulate(6, rows=100).envs, mechanisms="linear", targets={e: e for e in range(1, 7)})
    unlisted = post.edge_probs - np.tensordot(post.graph_probs, post.graphs, 1)
    left_out = 1 - post.graph_probs.sum()
    assert left_out > 0.01 and unlisted.min() > -1e-6 and 0.001 < unlisted.max() <= left_out + 1e-6


@pytest.mark.slow
def test_a_double_intervention():
    targets = np.array([[0, 0], [1, 1], [0, 1], [1, 0]], bool)
    truth = simulate(rows=3000, weights=EDGE, targets=targets, seed=11)
    post = quick(truth.envs, max_targets=2)
    assert_right(post, truth)
    assert post.latent_names == [2, 3] and "2 and 3: 1" in str(post)


@pytest.mark.slow
def test_a_parent_of_the_variance_alone_is_a_parent(rng):
    truth = simulate(rows=5000, weights=np.zeros((2, 2)), targets=EYE[[2, 0, 1]], noise_scales=1, seed=12)
    for e in (0, 1):
        truth.latents[e][:, 1] *= np.exp(0.8 * np.tanh(truth.latents[e][:, 0]))
    envs = {e: np.arcsinh(z @ [[1, 0.6], [-0.5, 1]]) for e, z in truth.latents.items()}
    post = infer(envs, progress=False)
    assert post.mechanisms != "linear" and post.edge_probs[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("mechanisms", ["location_scale", "flow"])
def test_a_curved_edge_is_found_and_no_other(mechanisms):
    weights = np.zeros((3, 3))
    weights[2, 0] = 1.2
    truth = simulate(3, rows=4000, weights=weights, mechanisms="location_scale", seed=13)
    assert_right(quick(truth.envs, mechanisms=mechanisms), truth, 0.95)


@pytest.mark.slow
def test_an_untargeted_mediator_is_background_and_leaves_the_link_undecided(tmp_path):
    chain = [[0, 1, 0], [0, 0, 1], [0, 0, 0]]
    truth = simulate(3, rows=2000, weights=chain, targets=[[0, 0, 0], [1, 0, 0], [0, 0, 1]], seed=1)
    quick(truth.envs).save(tmp_path / "fit")
    post = pyro_crl.load(tmp_path / "fit")
    assert post.latent_names == [1, 2] and post.links().verdict.tolist() == ["undecided"]
    assert np.tensordot(post.graph_probs, post.graphs, 1) == pytest.approx(post.edge_probs, abs=1e-4)
    assert post.transform(truth.envs[1], 1).shape == post.latents[1].shape == (2000, 2)
    assert [x.shape for x in post.sample(4, do={1: 0.5})] == [(4, 3), (4, 2)]
    assert len(post.influence(1)) == len(post.attribute(truth.envs[1])) == 2
    draws = post.to_arviz()["posterior"]
    assert np.array_equal(post.graphs[draws["graph"].values], draws["edges"].values)
    assert "no experiment targets" in str(post.check())
    post.report(tmp_path / "report.html")


@pytest.mark.slow
def test_rows_escape_without_a_screen():
    truth = simulate(rows=2000, escape=0.3, seed=1)
    post = quick(truth.envs)
    assert_right(post, truth, 0.98)
    for e in (1, 2):
        assert post.perturbed[e].mean() == pytest.approx(0.7, abs=0.07)
        assert np.mean((post.perturbed[e] > 0.5) == truth.perturbed[e]) > 0.8


@pytest.mark.slow
def test_batches_and_gaps_in_clean_columns_add_no_latent():
    truth = simulate(n_columns=6, rows=1500, batches=3, missing=0.05, seed=1)
    frame = truth.to_frame()
    post = quick(frame, env_column="environment", covariates=["batch"])
    assert_right(post, truth, 0.95)
    assert "Background" not in str(post)
    # A fitted outlier is held to the range of the other rows, and a new row is not.
    again = post.transform(frame[:1500], 0).clip(post.latents[0].min(0), post.latents[0].max(0))
    assert again == pytest.approx(post.latents[0], abs=0.05)


@pytest.mark.slow
def test_soft_interventions_that_keep_their_weights_leave_a_strong_link_undecided():
    post = quick(simulate(rows=1500, weights=EDGE, interventions="soft", seed=3).envs, interventions="soft")
    assert post.links().verdict.tolist() == ["undecided"]
    assert np.sort(post.target_probs.max(1)).round().tolist() == [0, 1, 1]
