import random

import numpy as np
import pyro
import pytest
import torch

from models.scores.recovery import score
from models.systems import flawed
from pyro_crl import infer, load, metrics, simulate
from pyro_crl._inference import modes
from pyro_crl._inference.initialise import start
from pyro_crl._inference.training import Diverged


@pytest.fixture
def small(truth):
    return [x[:200] for x in truth.envs.values()]


def quick(envs, **arguments):
    return infer(envs, effort="quick", progress=False, **arguments)


def is_right(post, truth):
    """Names are matched through the targets, so this holds for any subset of the rows."""
    return metrics.shd(post.map_graph, truth.graph, truth.targets[1:].argmax(0)) == 0


def random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def test_the_process_is_left_as_it_was_and_does_not_matter(hasty, small, unchanged_settings, tmp_path):
    usual = hasty(small)
    validating = torch.distributions.Distribution._validate_args
    try:
        torch.set_default_dtype(torch.float64)
        torch.distributions.Distribution.set_default_validate_args(not validating)
        torch.manual_seed(5)
        plate, lowered = pyro.plate("rows", 7, dim=-1), torch.autocast("cpu")
        with torch.inference_mode(), lowered, plate, pyro.poutine.trace() as outer:
            before = unchanged_settings(), random_states()
            post = hasty(small)
            post.to_arviz()
            post.influence()
            post.sample(5)
            post.attribute(small[0])
            post.save(tmp_path / "fit")
            load(tmp_path / "fit")
            simulate(rows=5)
            assert (unchanged_settings(), random_states()) == before
        assert not outer.trace.nodes
    finally:
        torch.set_default_dtype(torch.float32)
        torch.distributions.Distribution.set_default_validate_args(validating)
    assert np.array_equal(post.latents[1], usual.latents[1]) and np.array_equal(
        post.graph_probs, usual.graph_probs
    )
    assert not np.array_equal(hasty(small, seed=1).latents[1], usual.latents[1])


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_names_the_remedy(allocate, small, monkeypatch):
    monkeypatch.setattr("pyro_crl._infer.fit", lambda *_: allocate(1 << 58))
    with pytest.raises(MemoryError, match=r"\AThe data need more memory.*fewer rows"):
        infer(small)


def test_progress_names_the_stages_or_is_silent(hasty, small, capfd, recwarn):
    hasty(small)
    assert capfd.readouterr() == ("", "") and all(str(w.message).startswith("Failed (") for w in recwarn)
    hasty(small, progress=True)
    shown = capfd.readouterr().err
    assert all(stage in shown for stage in ("warming up", "Laplace", "weighing graphs", "SVI"))


def test_units_change_nothing(hasty, small):
    scales = np.array([1e-3, 1e3])
    plain, scaled = hasty(small), hasty([x * scales + [0, 1e8] for x in small])
    assert scaled.edge_probs == pytest.approx(plain.edge_probs, abs=0.02)
    assert np.abs(scaled.latents[0] - plain.latents[0]).mean() < 0.02


def test_a_duplicated_column_changes_nothing(hasty, small):
    plain, doubled = hasty(small), hasty([np.column_stack([x, x[:, 0]]) for x in small])
    assert np.array_equal(doubled.map_graph, plain.map_graph)
    assert metrics.mcc(doubled.latents, plain.latents) > 0.98


def test_an_unrelated_column_is_reported(hasty, small, rng):
    envs = [np.column_stack([x, rng.normal(size=len(x))]) for x in small]
    with pytest.warns(UserWarning, match="unexplained.*false edges"):
        assert str(hasty(envs, n_latents=2, noise=False)).startswith("Failed (")
    post = hasty(envs)
    assert len(post.latent_names) == 2 and "Background factors, which no experiment targets: 1" in str(post)


def test_torchs_default_device_does_not_matter(hasty, small):
    with torch.device("meta"):
        post = hasty(small, device="cpu")
    assert np.array_equal(post.latents[1], hasty(small, device="cpu").latents[1])


def test_one_latent(hasty):
    truth = simulate(1, rows=300)
    post = hasty(truth.envs)
    assert post.graph_probs.tolist() == [1] and post.edges().empty and "no edges" in str(post)
    for e, z in truth.latents.items():  # offsets can shift one environment's ranks among another's
        assert metrics.mcc(post.latents[e], z, method="spearman") == pytest.approx(1)


def test_a_diverged_fit_is_retried_more_gently_and_then_raises(hasty, small, monkeypatch):
    rates, warm_up = [], start.warm_up

    def fails_twice(*arguments):
        rates.append(arguments[-1].rate)
        if len(set(rates)) != 3 or rates.count(rates[0]) > 1:
            raise Diverged("not finite")
        return warm_up(*arguments)

    monkeypatch.setattr(start, "warm_up", fails_twice)
    assert np.isfinite(hasty(small).latents[0]).all() and rates[0] > rates[1] > rates[2]
    with pytest.raises(RuntimeError, match="diverged 3 times"):
        hasty(small)


@pytest.mark.parametrize("size", [8, pytest.param(1e12, marks=pytest.mark.slow)])
def test_a_wild_row_makes_no_edge(size):
    truth = simulate(rows=1000, weights=np.zeros((2, 2)), seed=4)
    truth.envs[0][17] = [size, -size]
    post = quick(truth.envs)
    assert post.edge_probs.max() < 0.3 and "outliers" in str(post)
    assert np.delete(post.latents[0], 17, 0).std(0) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_heavy_tails_stay_in_the_latents_and_make_no_link():
    truth = flawed.imperfect(33_018)
    post = infer(truth.envs, mechanisms="linear", progress=False)
    assert metrics.mcc(post.latents, truth.latents, method="spearman") > 0.99
    assert post.links().probability.max() < 0.5 and post.check().ok


@pytest.mark.slow
def test_coarse_integers(truth):
    post = quick([(20 * x).round().astype(int) for x in truth.envs.values()])
    assert is_right(post, truth) and metrics.mcc(post.latents, truth.latents) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(50_000, 50, 5000), (50, 50_000, 5000)])
def test_very_unequal_environments(sizes):
    truth = simulate(rows=50_000, weights=[[0, 1.2], [0, 0]], seed=5)
    post = quick([x[:size] for x, size in zip(truth.envs.values(), sizes, strict=True)])
    assert is_right(post, truth)
    assert metrics.mcc({e: post.transform(x) for e, x in truth.envs.items()}, truth.latents) > 0.9


@pytest.mark.slow
def test_three_latents_in_ten_columns():
    truth = simulate(3, n_columns=10, rows=5000, mixing="warp", seed=6)
    post = infer(truth.envs, progress=False)
    assert is_right(post, truth) and metrics.mcc(post.latents, truth.latents) > 0.95


def test_rows_beyond_those_of_the_evidence_still_fit_the_mixing(truth, monkeypatch):
    monkeypatch.setattr(modes, "EVIDENCE_ROWS", 500)
    post = infer(truth.envs, effort="quick", progress=False)
    assert score(post, truth, 0)["right"] and metrics.mcc(post.latents, truth.latents) > 0.98
    assert [len(p) for p in post.perturbed.values()] == [1500] * 3
    assert post.perturbed[1].min() > 0.9 and not post.perturbed[0].any()


@pytest.mark.slow
def test_offsets_make_no_link_at_the_least_effort():
    post = infer(flawed.imperfect(33_042).envs, effort="quick", progress=False)
    assert post.links().probability.max() < 0.9
