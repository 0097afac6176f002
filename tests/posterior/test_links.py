from dataclasses import replace

import numpy as np
import pytest
import torch

from models.systems.flawed import common_cause, imperfect
from pyro_crl import Posterior, infer, metrics, plot, simulate
from pyro_crl._posterior.links import links


def with_weights(post, weights):
    """The usual fit, as if these were the draws of its first latent's weight on the second."""
    program = post._record.program
    drawn = torch.zeros(1, len(weights), 2, 2)
    drawn[0, :, 0, 1] = torch.tensor(weights)
    scales = torch.tensor([1.0, 2.0]).expand(1, len(weights), 2)
    draws = replace(program.draws, weights=drawn, curvature=0 * drawn, noise_scale=scales, sites={})
    return Posterior(
        replace(post._record, program=replace(program, draws=draws, edges=(drawn != 0).double().mean(1)))
    )


def test_a_strong_edge_is_linked_and_leads_the_summary(post):
    assert post.links().to_dict("records") == [
        {
            "first": "drug",
            "second": "heat",
            "probability": pytest.approx(post.edge_probs.sum()),
            "prior": 0.5,
            "verdict": "linked",
            "confounded": pytest.approx(0.05, abs=0.05),
        }
    ]
    assert str(post).startswith("Links between latents") and "next to nothing" not in str(post)


@pytest.mark.parametrize(
    ("weights", "verdict", "learned"),
    [
        ([0.0] + [0.1] * 19, "linked", True),
        ([0.0] * 6 + [0.39] * 4, "unlinked", True),
        ([0.0] * 6 + [0.41] * 4, "undecided", False),
        ([0.0] * 9 + [1.0], "undecided", True),
    ],
)
def test_only_a_link_that_can_be_no_more_than_faint_is_unlinked(weights, verdict, learned, post):
    changed = with_weights(post, weights)
    assert changed.links().verdict.tolist() == [verdict]
    assert (
        ("next to nothing" in str(changed)) == ("next to nothing" in changed._repr_html_()) == (not learned)
    )


def test_the_prior_is_the_users(hasty):
    envs = simulate(3, rows=100).envs
    prior = {("a", "b"): 1, ("a", "c"): 0, ("c", "a"): 0}
    post = hasty(envs, mechanisms="linear", targets={1: "a", 2: "b", 3: "c"}, edge_prior=prior)
    table = post.links().set_index(["first", "second"])
    assert table.prior.to_dict() == pytest.approx({("a", "b"): 1, ("a", "c"): 0, ("b", "c"): 0.5})
    assert (table.verdict["a", "b"], table.verdict["a", "c"]) == ("linked", "unlinked")


def test_noise_in_as_many_columns_as_latents_makes_no_link():
    envs = simulate(rows=1000, weights=np.zeros((2, 2)), measurement_noise=0.3).envs
    assert infer(envs, effort="quick", progress=False).links().probability[0] < 0.7


def test_a_hidden_common_cause_is_no_link_and_is_shown(post, tmp_path):
    found = infer(common_cause(500).envs, mechanisms="linear", effort="quick", progress=False)
    assert found.links().probability[0] < 0.5 < found.links().confounded[0]
    found.report(tmp_path / "report.html")
    assert "A hidden cause probably acts on both 1 and 2." in (tmp_path / "report.html").read_text()
    assert "1 <-> 2" in str(found) and "<->" not in str(post)
    dashed = [
        sum(arrow.get_linestyle() == "--" for arrow in plot.graph(each).patches) for each in (found, post)
    ]
    assert dashed == [1, 0]


@pytest.mark.parametrize(
    ("correlation", "weight", "expected"), [(0.1, 0, 0), (-0.3, 0, 1), (0, 0.4, 0), (0, 1, 1)]
)
def test_a_background_latent_is_a_common_cause_too_unless_it_is_faint(correlation, weight, expected, wide):
    """With weights of w on both, the correlation is w² / (1 + w²)."""
    record = wide[1]._record
    draws, weights = record.program.draws, torch.tensor([[0, 0, 0], [0, 0, 0], [weight, weight, 0.0]])
    draws = replace(
        draws,
        weights=weights.expand_as(draws.weights),
        curvature=0 * draws.curvature,
        noise_scale=torch.ones_like(draws.noise_scale),
        sites={"confounding": torch.tensor([correlation, 0.0, 0.0]).expand_as(draws.noise_scale)},
    )
    record = replace(record, program=replace(record.program, draws=draws), latent_names=record.all_names[:2])
    assert links(record).confounded.tolist() == [expected]


def test_a_common_cause_is_not_weighed_under_soft_interventions(truth, hasty):
    post = hasty(truth.envs, interventions="soft")
    assert post.links().confounded.isna().all() and "confounded" not in post._repr_html_()


@pytest.mark.slow
def test_offsets_and_outliers_are_taken_out_of_the_latents(rng):
    truth = simulate(rows=3000, weights=np.zeros((2, 2)), mixing="warp", seed=3)
    envs = {
        e: x + offset
        for (e, x), offset in zip(truth.envs.items(), [0, [0.2, -0.1], [-0.1, -0.2]], strict=True)
    }
    envs[0][:30] += rng.normal(0, 8, (30, 2))
    post = infer(envs, mechanisms="linear", progress=False)
    assert post.links().verdict[0] != "linked" and "offsets" in str(post)
    assert 20 <= post._record.notes.rows_left_out <= 35 and abs(post.latents[0]).max() < 6
    # Outliers' latents are held to the range of the other rows.
    held = post.transform(envs[1], env=1).clip(post.latents[1].min(0), post.latents[1].max(0))
    assert held == pytest.approx(post.latents[1])
    assert not np.allclose(post.transform(envs[1]), post.latents[1], atol=0.05)


@pytest.mark.slow
def test_offsets_that_a_flow_could_bend_to_hide_make_no_link():
    """A flow without offsets finds little of these, and links the latents with probability 1."""
    truth = imperfect(33_037)
    post = infer(truth.envs, progress=False)
    assert not truth.graph.any() and post.links().probability[0] < 0.5
    assert metrics.mcc(post.latents, truth.latents) > 0.95
