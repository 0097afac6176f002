from dataclasses import replace

import numpy as np
import pytest
import torch

from pyro_crl import Posterior, infer, simulate
from pyro_crl._posterior.departures import departures

EDGE = np.array([[0, 1.0], [0, 0]])
TARGETS = np.eye(3, 2, -1, dtype=bool)


def system(weight=1.0, rows=3000, means=(2, -2), targets=TARGETS):
    truth = simulate(
        rows=rows, weights=weight * EDGE, noise_scales=1, intervened_means=means, targets=targets
    )
    return list(truth.latents.values())


def found(post, failed=True):
    return {finding.check for finding in post.check().findings if finding.failed == failed}


@pytest.mark.parametrize("rows", [40, 3000])
def test_a_sound_fit_passes(rows, exact):
    post = exact(system(rows=rows), EDGE, TARGETS)
    assert post.check().ok and post.check() and "Graph: no check failed" in str(post)


def test_a_small_violation_passes_however_significant(exact):
    latents = system(rows=100_000)
    latents[1][:, 1] += 0.1
    assert exact(latents, EDGE, TARGETS).check().ok


def test_a_mechanism_that_changes_without_being_a_target_fails_and_leads_the_summary(exact):
    latents = system()
    latents[1][:, 1] = latents[1][:, 0] + 1.5 * (latents[1][:, 1] - latents[1][:, 0])
    post = exact(latents, EDGE, TARGETS)
    (finding,) = [each for each in post.check().findings if each.check == "invariance"]
    assert (
        not post.check().ok
        and not post.check()
        and "(latent 'b' in experiment " in finding.message
        and finding.remedy
    )
    assert str(post).startswith("Failed (")


def test_a_small_change_of_mechanism_has_the_same_limit_whatever_the_mechanisms(exact, hasty, truth):
    fits = exact(system(), EDGE, TARGETS), hasty(truth.envs, mechanisms="location_scale")

    def fails(post, size):
        diagnostics = replace(post._record.diagnostics, variation=[[0, size], [0, 0], [0, 0]])
        return "invariance" in found(Posterior(replace(post._record, diagnostics=diagnostics)))

    assert all(fails(post, 0.12) and not fails(post, 0.08) for post in fits)


def test_noise_that_comes_to_scale_with_a_parent_fails(exact):
    latents = system()
    cause, effect = latents[1].T
    latents[1][:, 1] = cause + (effect - cause) * np.exp(0.4 * (cause - 2) - 0.16)
    assert "invariance" in found(exact(latents, EDGE, TARGETS))


def test_latents_that_are_only_targeted_together_fail_coverage(exact):
    targets = np.array([[0, 0], [1, 1]], bool)
    assert found(exact(system(targets=targets), EDGE, targets)) == {"coverage"}


def test_a_soft_intervention_beside_a_perfect_one_fails(exact):
    latents = system()
    post = exact([*latents, latents[0] + [0, 2]], EDGE, TARGETS[[0, 1, 2, 2]])
    assert "perfect interventions" in found(post) and "invariance" not in found(post)


def test_rows_of_another_shape_fail_the_fit(exact, rng):
    latents = system()
    latents[2][:, 1] = rng.choice([-3, -1], 3000) + rng.normal(0, 0.1, 3000)
    post = exact(latents, EDGE, TARGETS)
    assert found(post) == {"fit"} and "rows of experiment 2 are" in post.check().findings[0].message


def test_a_latent_without_a_real_experiment_fails_coverage(exact):
    assert found(exact(system()[:2], EDGE, TARGETS[:2])) == {"coverage"}
    assert found(exact(system(means=(0.2, 2)), EDGE, TARGETS)) == {"coverage"}


def test_a_ratio_that_is_flat_on_many_rows_is_a_note(exact):
    latents = system(weight=0, means=(2, 0))
    latents[2][:, 1] *= 1.5
    post = exact(latents, 0 * EDGE, TARGETS)
    assert post.check().ok and found(post, failed=False) == {"coverage"}


@pytest.mark.parametrize(("weight", "notes"), [(2, {"genericity"}), (3, set())])
def test_the_non_generic_system_gets_a_note(weight, notes, exact):
    post = exact(system(weight, means=(2, 2)), EDGE, TARGETS)
    assert post.check().ok and found(post, failed=False) == notes


def test_chains_that_find_different_latents_fail(post):
    record = post._record
    assert post.check().ok and min(record.notes.agreement) < 1
    unstable = Posterior(replace(record, notes=replace(record.notes, agreement=[0.99, 0.5])))
    assert found(unstable) == {"stability"} and "'heat'" in str(unstable.check())


def test_one_data_set_split_at_random_shows_nothing(truth):
    post = infer(np.split(truth.envs[0], 3), effort="quick", progress=False)
    assert post.latent_names == [] and str(post).startswith("No latent was found")
    assert post.sample(3)[0].shape == (3, 2) and not any(p.max() > 0.5 for p in post.perturbed.values())


def test_dependence_on_correlated_latents_is_a_multiple_correlation(rng):
    latents = torch.tensor(rng.uniform(-1, 1, (500, 4)).cumsum(1))
    noise = torch.tensor(rng.uniform(-1, 1, (500, 4))) + 0.1 * latents[:, :1]
    others = torch.ones(4, 4, dtype=torch.bool).triu(1)
    dependence = departures(noise, latents, others)[1][:, :4]
    for j in range(1, 4):
        x, y = (v - v.mean(0) for v in (latents[:, :j].numpy(), noise[:, j].numpy()))
        explained = 1 - np.linalg.lstsq(x, y)[1][0] / (y @ y)
        assert dependence[j].square().sum().item() == pytest.approx(explained, rel=1e-3)
    assert not dependence[~others.T].any()


def test_the_targets_have_a_verdict_of_their_own(post):
    found = post._record.diagnostics
    for size, sound in ((0.3, True), (3.0, False)):
        verdict = Posterior(replace(post._record, diagnostics=replace(found, misfit=[size, 0, 0]))).check()
        assert (verdict.targets_ok, verdict.graph_ok) == (sound, False)
        assert all("experiment 'drug'" in finding.message for finding in verdict.findings if finding.failed)


def test_a_multiple_correlation_stays_under_one(exact, rng):
    """The target all but equals a skewed cause, so both it and its square correlate with that cause."""
    latents = system()
    latents[2][:, 0] = rng.exponential(size=3000)
    latents[2][:, 1] = latents[2][:, 0] + rng.normal(-2, 0.3, 3000)
    dependence = exact(latents, EDGE, TARGETS)._record.diagnostics.dependence[2][1]
    assert 0.85 < dependence <= np.corrcoef(latents[2].T)[0, 1] + 0.02
