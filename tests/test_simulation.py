import numpy as np
import pytest
from scipy import stats

from pyro_crl import metrics, simulate


def test_the_latents_follow_the_stated_system():
    scales, means = np.array([1, 0.5, 2, 1]), np.array([2, -2, 3, -3])
    truth = simulate(4, rows=40_000, noise_scales=scales, intervened_means=means, seed=3)
    assert truth.graph.sum() == 4 and not truth.targets[0].any() and (truth.targets.sum(0) == 1).all()
    for z, hit in zip(truth.latents.values(), truth.targets, strict=True):
        noise = (z - z @ (truth.weights * ~hit) - means * hit) / scales
        assert np.abs(noise.mean(0)).max() < 0.03 and np.abs(np.cov(noise.T) - np.eye(4)).max() < 0.03


@pytest.mark.parametrize(
    ("mixing", "n"),
    [("paper", 2), ("tanh", 2), ("warp", 2), ("tanh", 5), ("warp", 5), ("tanh", 20), ("warp", 20)],
)
def test_mixings_are_really_nonlinear(mixing, n):
    scores = []
    for seed in range(15):
        truth = simulate(n, rows=1500 // n, mixing=mixing, seed=seed)
        x, z = (np.concatenate(list(part.values())) for part in (truth.envs, truth.latents))
        x = np.column_stack([x, np.ones(len(x))])
        scores.append(metrics.mcc(x @ np.linalg.lstsq(x, z)[0], z))
    assert np.median(scores) <= 0.93


@pytest.mark.parametrize("noise", ["skewed", "bimodal"])
def test_other_noise_has_the_stated_scale_and_is_not_normal(noise):
    z = simulate(1, rows=50_000, noise_scales=2, noise_shape=noise).latents[0][:, 0]
    assert (z.mean(), z.std()) == pytest.approx((0, 2), abs=0.04)
    assert abs(stats.kurtosis(z)) > 1


def test_a_target_is_cut_from_its_nonlinear_parent():
    truth = simulate(
        rows=20_000, weights=[[0, 1], [0, 0]], targets=[[0, 0], [0, 1]], mechanisms="location_scale"
    )
    spreads = [
        np.ptp(stats.binned_statistic(*z.T, "std", np.quantile(z[:, 0], np.linspace(0, 1, 9)))[0])
        for z in truth.latents.values()
    ]
    assert spreads[0] > 0.3 and spreads[1] < 0.1


def test_the_seed_fixes_everything():
    first, again, other = (simulate(rows=10, seed=seed).envs[1] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_columns": 1}, "n_latents ≤ n_columns"),
        ({"n_latents": 3, "mixing": "paper"}, "n = d = 2"),
        ({"weights": [[0, 1], [1, 0]]}, "cycle"),
        ({"weights": np.zeros((3, 3))}, "n_latents"),
        ({"noise_scales": 0}, "positive"),
        ({"intervened_means": [1, 2, 3]}, "one finite number, or an array"),
        ({"targets": [[1, 0, 0]]}, r"\(environments, 2\)"),
        ({"mechanisms": "flow"}, "can't be simulated"),
        ({"noise_shape": "pink"}, "'skewed' or 'bimodal'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        simulate(**arguments)


def test_rows_that_escape_are_usual_and_soft_targets_keep_their_parents():
    given = {"rows": 20_000, "weights": [[0, 1], [0, 0]], "targets": [[0, 0], [0, 1]], "intervened_means": 3}
    truth = simulate(escape=0.3, interventions="soft", intervened_weights=0.5, **given)
    z, reached = truth.latents[1], truth.perturbed[1]
    assert reached.mean() == pytest.approx(0.7, abs=0.01) and not truth.perturbed[0].any()
    assert np.polyfit(*z[reached].T, 1) == pytest.approx([0.5, 3], abs=0.05)
    assert np.polyfit(*z[~reached].T, 1) == pytest.approx([1, 0], abs=0.05)


def test_a_simulated_screen_has_its_depth_batches_and_gaps():
    frame = simulate(n_columns=50, rows=1000, depth=500, batches=3, missing=0.1).to_frame()
    genes = frame.filter(like="x")
    assert sorted(set(frame.batch)) == [0, 1, 2] and genes.isna().mean(axis=None) == pytest.approx(
        0.1, abs=0.01
    )
    assert genes.sum(axis=1).median() == pytest.approx(450, rel=0.1) and not (genes % 1).any(axis=None)
