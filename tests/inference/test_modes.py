"""The weights of modes, and the posterior over their targets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from pyro_crl import simulate
from pyro_crl._inference.laplace.approximation import Approximation
from pyro_crl._inference.laplace.at_mode import approximate
from pyro_crl._inference.laplace.saturated import Saturated
from pyro_crl._inference.laplace.targets import WithTargets, _likeliest
from pyro_crl._inference.stacking import PRIOR_ROWS, as_chains, contenders, stacking_weights

pytestmark = pytest.mark.usefixtures("unvalidated")


def test_modes_that_each_explain_their_own_rows_get_their_shares_of_the_rows():
    counts = torch.tensor([70, 20, 0])
    log_densities = torch.eye(3)[torch.repeat_interleave(counts)].T.clamp(min=1e-30).log()
    exact = (counts + PRIOR_ROWS) / (90 + 3 * PRIOR_ROWS)
    assert stacking_weights(log_densities).tolist() == pytest.approx(exact.tolist(), abs=1e-4)


def test_two_modes_get_the_weights_at_which_the_slope_is_zero(rng):
    x = rng.normal(size=2000)
    first, second = np.exp(-((x - np.array([[0.1], [-0.2]])) ** 2) / 2)
    exact = brentq(
        lambda w: (
            ((first - second) / (w * first + (1 - w) * second)).sum() + PRIOR_ROWS * (1 / w - 1 / (1 - w))
        ),
        0.01,
        0.99,
    )
    assert stacking_weights(torch.tensor(np.log([first, second])))[0].item() == pytest.approx(exact, abs=1e-4)
    assert 0.5 < exact < 0.85


def test_a_broken_mode_gets_next_to_nothing_and_two_that_are_alike_share_the_rest():
    good = -torch.randn(1000).square() / 2
    assert stacking_weights(torch.stack([good, good - 1, good])).tolist() == pytest.approx(
        [0.5, 0, 0.5], abs=0.003
    )


def test_a_mode_may_trail_by_what_its_own_errors_explain_and_no_more():
    best, errors = torch.randn(2, 40_000)
    errors = errors - errors.mean()
    others = [best - 0.04, best - 0.04 + 0.3 * errors, best - 0.1 + 0.3 * errors, best - 0.3 + 2 * errors]
    assert contenders(torch.stack([best, *others])).tolist() == [True, False, True, False, False]


def test_the_chains_together_give_the_modes_their_weights():
    shares = as_chains(torch.tensor([0.6, 0.3, 0.1]), 2)
    torch.testing.assert_close(shares, torch.tensor([[1, 0, 0], [0.2, 0.6, 0.2]]))


def test_the_assignments_that_are_expanded_are_the_most_probable(layout_of):
    layout = layout_of(np.eye(3, 2, -1, dtype=bool))
    probs = torch.tensor([[1, 0, 0], [0.3, 0.6, 0.1], [0.2, 0.001, 0.799]])
    assert [each.tolist() for each in _likeliest(probs.log(), layout)] == [[0, 0, 2], [0, 1, 0], [0, 2, 2]]


@pytest.fixture
def weak(unmixed):
    """A fourth experiment barely moves the first latent. The mode takes it to have no target."""
    targets = np.eye(3, 2, -1, dtype=bool)[[0, 1, 2, 1]]
    means = np.array([[2.0], [2], [2], [0.3]]).repeat(2, 1)
    truth = simulate(
        rows=300, weights=[[0, 1], [0, 0]], targets=targets, intervened_means=means, noise_scales=1, seed=2
    )
    latents = truth.latents | {3: truth.latents[0][::-1] + 0.33}
    mode, codes = unmixed(replace(truth, latents=latents, targets=targets & (np.arange(4) < 3)[:, None]))
    mode.layout.log_prior[3] = torch.tensor([0.5, 0.5, 0]).log()
    return mode, codes


@pytest.mark.parametrize("proposed", [0.1, 0.9])
def test_a_target_has_the_probability_that_two_separate_fits_give_whatever_proposed_it(weak, proposed):
    mode, codes = weak
    fits = []
    for choice in (0, 1):
        torch.manual_seed(0)
        layout = replace(mode.layout, choice=torch.tensor([0, 1, 2, choice]))
        fits.append(
            approximate(replace(mode, layout=layout), mode.terms, codes, amplitudes=torch.full((2,), 0.01))
        )
    exact = torch.tensor([each.log_evidence for each in fits]).softmax(0)[1].item()
    proposal = mode.layout.certain.index_put(
        (torch.tensor(3),), torch.tensor([1 - proposed, proposed, 0]).double().log()
    )
    joint = WithTargets.of(fits[0], proposal)
    assert 0.1 < exact < 0.9
    assert joint.log_probs(joint.found.evidence.softmax(0))[3, 1].exp().item() == pytest.approx(
        exact, abs=0.1
    )


def test_an_edge_is_averaged_over_the_targets(approximated, graphs_of):
    """Two hypotheses with the same evidence, of which one is sure of an edge and the other knows nothing."""
    found = approximated(simulate(rows=1000, weights=[[0, 1], [0, 0]], intervened_means=2))
    sure = Approximation(found.hypotheses[:1], found.likelihoods[:1])
    evidence = torch.tensor(0.0).double()
    blank = replace(
        sure.likelihoods, slope=0 * sure.likelihoods.slope, precision=0 * sure.likelihoods.precision
    )
    edges = []
    for lead in (-30, 0, 30):
        rival = replace(sure, likelihoods=replace(blank, constant=sure.evidence + lead + evidence))
        posterior = graphs_of(Approximation.joined([sure, rival]))
        share = posterior.hypotheses[0][0].item()
        edges.append(posterior.edges[0, 0, 1].item())
        assert edges[-1] == pytest.approx(share + (1 - share) * 0.25, abs=0.01)
    assert edges[0] > 0.99 > edges[1] > 0.26 > edges[2]


def test_aligning_a_mode_with_other_names_keeps_its_likelihood(unmixed):
    mode, codes = unmixed(simulate(3, rows=200), "location_scale")
    values = Saturated.of(mode, codes, mode.layout.movable).completed(mode.values)
    values |= {"confounding": torch.tensor([0.5, 0, -0.2]).double(), "tails": 0 * values["tails"] - 4}
    mode = replace(mode, values=values)
    other = replace(mode.layout, choice=torch.tensor([0, 3, 1, 2]), log_prior=torch.full((4, 4), 0.25).log())
    aligned, heights = mode.aligned(other), []
    for each in (mode, aligned):
        saturated = Saturated.of(each, codes, each.layout.movable)
        heights.append(saturated.log_likelihood(saturated.completed(each.values)))
    assert aligned.layout.choice.tolist() == [0, 3, 1, 2] and not aligned.layout.targets.equal(
        mode.layout.targets
    )
    assert heights[1] == pytest.approx(heights[0], rel=1e-5)
