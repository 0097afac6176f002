"""The model of a screen's mean shifts and its sampler, against exact answers."""

import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

from pyro_crl._environments.knowledge import Knowledge
from pyro_crl._inference.screen.gibbs import Chain
from pyro_crl._inference.screen.line_fit import NONE
from pyro_crl._inference.screen.line_model import NEW_LATENT_LOG_ODDS
from pyro_crl._inference.screen.lines import find_lines
from pyro_crl._inference.screen.options import Prediction
from pyro_crl._inference.screen.regression import Regression
from pyro_crl._inference.screen.replicates import Group, Replicates
from pyro_crl._inference.screen.shifts import Shifts
from pyro_crl._inference.screen.space import Space
from pyro_crl._inference.screen.spreads import Spreads

D, FACTORS = 24, 4
SPACE = Space(torch.ones(D), torch.eye(D, FACTORS), torch.eye(FACTORS), torch.ones(D, dtype=torch.bool))


def shifts_of(means, error, design=None, information=0.0, ties=None, effects=None):
    """The means are given whole, and the covariates' estimated ``effects`` are taken from them."""
    size = len(means)
    design = np.zeros((size, 0)) if design is None else design
    c, effects = design.shape[1], np.zeros((0, D)) if effects is None else effects
    parts = (SPACE.coordinates(torch.as_tensor(x).float()) for x in (means - design @ effects, effects))
    groups = [
        Group(x.double().numpy(), k, np.full(size, error), own.double().numpy(), information * np.eye(c))
        for x, own, k in zip(*parts, SPACE.dimensions, strict=True)
    ]
    ties, rows = np.arange(size) if ties is None else ties, torch.full((size,), 1 / error)
    return Shifts(design, groups, [g.effects for g in groups], torch.zeros(size, D), rows, ties, SPACE)


def one_control(size):
    return Knowledge(None, 1, (), {0: None}, tuple(range(size)), None)


def test_rows_that_come_and_go_leave_the_posterior_of_those_that_stay(rng):
    features, values, variances = rng.normal(size=(9, 3)), rng.normal(size=(9, 5)), rng.uniform(1, 2, 9)
    prior = np.diag([1.0, 2.0, 3.0]), rng.normal(size=(3, 5))
    fit = Regression.of(features[:6], values[:6], variances[:6], *prior)
    for row, sign in (6, 1), (0, -1), (7, 1), (8, 1), (1, -1):
        fit.add(features[row], values[row], sign / variances[row])
    covariance, mean, x = np.linalg.inv(prior[0]), np.linalg.solve(*prior), features[2:]
    gain = covariance @ x.T @ np.linalg.inv(x @ covariance @ x.T + np.diag(variances[2:]))
    assert fit.mean == pytest.approx(mean + gain @ (values[2:] - x @ mean))
    assert fit.covariance == pytest.approx(covariance - gain @ x @ covariance)


def test_a_shift_is_predicted_by_the_ratio_of_two_marginal_likelihoods(rng):
    """The features are 1, a covariate and two lines. The last experiment is tried on each line."""
    features, values, errors = rng.normal(size=(7, 4)), rng.normal(size=(7, 5)), rng.uniform(1, 2, 7)
    fit = Regression.of(features[:6], values[:6], errors[:6], np.eye(4), np.zeros((4, 5)))
    group, strengths = Group(values, 5, errors, np.zeros((1, 5)), np.zeros((1, 1))), np.array([-1.5, 0.4])
    found = Prediction.of(fit, features[6, :2], group, 6, 0.0, 0.0).log_density(strengths, 0.0)

    def evidence(rows):
        covariance = features[:rows] @ features[:rows].T + np.diag(errors[:rows])
        return multivariate_normal(cov=covariance).logpdf(values[:rows].T).sum()

    for line, k in product(range(2), range(2)):
        features[6, 2:] = strengths[k] * np.eye(2)[line]
        assert found[line, k] - 2.5 * math.log(2 * math.pi) == pytest.approx(evidence(7) - evidence(6))


@pytest.mark.parametrize("variance", [0.0, 0.2])
def test_replicates_are_pooled_by_generalised_least_squares_with_their_own_variance(variance, rng):
    environment, sizes = np.repeat(np.arange(8), 5), rng.integers(5, 60, 40).astype(float)
    design, errors = rng.normal(size=(40, 1)), 1 / sizes + variance
    features = np.c_[np.eye(8)[environment], design]
    means = features @ rng.normal(size=(9, D)) + errors[:, None] ** 0.5 * rng.normal(size=(40, D))
    replicates = Replicates(
        environment, sizes, design, torch.as_tensor(means).float(), np.zeros((1, 1)), torch.zeros(1, D)
    )
    found, means[:, :FACTORS] = replicates.pooled(SPACE, 1), 0
    exact = np.linalg.solve(features.T / errors @ features, features.T / errors @ means)
    assert found.errors == pytest.approx(1 / np.bincount(environment, 1 / errors), rel=0.2)
    assert np.r_[found.shifts, found.effects] == pytest.approx(exact, abs=0.03)


@pytest.mark.parametrize("copies", [1, 4])
def test_columns_that_repeat_each_other_count_once(copies):
    space = SPACE.with_errors_like(torch.randn(300, D // copies).repeat_interleave(copies, 1))
    assert space.dimensions == (FACTORS, pytest.approx((D - FACTORS) / copies, abs=1))
    shifts = torch.randn(3, D)
    torch.testing.assert_close(space.shifts(*space.coordinates(shifts)), shifts)


@pytest.mark.parametrize("ties", [[0, 1, 2, 3], [0, 1, 1, 1]], ids=["one by one", "together"])
def test_without_information_the_sampler_draws_from_the_prior(ties, rng, monkeypatch):
    def pattern(lines):
        return sum(line == NONE for line in lines), tuple(
            sorted(Counter(k for k in lines if k != NONE).values())
        )

    # Each pattern's number of assignments, times the prior of one
    exact = {
        (idle, sizes): ways
        * math.factorial(idle)
        * math.prod(math.factorial(size - 1) * math.exp(NEW_LATENT_LOG_ODDS) for size in sizes)
        for idle, sizes, ways in [
            *[(3, (), 1), (2, (1,), 3), (1, (2,), 3), (1, (1, 1), 3)],
            *[(0, (3,), 1), (0, (1, 2), 3), (0, (1, 1, 1), 1)],
        ]
    }
    monkeypatch.setattr("pyro_crl._inference.screen.gibbs.JOINT_MOVES", 1)
    chain = Chain(shifts_of(np.zeros((4, D)), 1e9, ties=np.array(ties)), one_control(4), 5, rng)
    drawn = Counter(pattern(chain.sweep().lines[1:].tolist()) for _ in range(600))
    for each, weight in exact.items():
        assert drawn[each] / 600 == pytest.approx(weight / sum(exact.values()), abs=0.06)


def test_many_idle_experiments_do_not_add_up_to_a_latent(rng):
    shifts = shifts_of(rng.normal(0, 0.2, (25, D)), 0.04)
    assert not len(find_lines(shifts, one_control(25), 6, lambda: None).directions)


@pytest.mark.parametrize("information", [0.05, 300.0])
def test_a_batch_that_nearly_coincides_with_a_latent_never_merges_it_with_another(information, rng):
    """Experiments 1 and 2 share a latent. So do 3 and 4, which alone are in the second batch."""
    targets = np.array([-1, 0, 0, 1, 1, -1, -1])[:, None] == np.arange(2)
    means = targets @ rng.normal(0, 0.5, (2, D)) + rng.normal(0, 0.07, (7, D))
    estimated = rng.normal(0, information**-0.5, (1, D))  # the batch has no effect, so this is all error
    ties = np.array([0, 1, 2, 3, 3 if information < 1 else 4, 5, 6])
    shifts = shifts_of(means, 0.005, 1.0 * targets[:, 1:], information, ties, estimated)
    probs = find_lines(shifts, one_control(7), 6, lambda: None).probs[:, 1:]
    shared = probs @ probs.T
    assert shared[1, 2] > 0.95 and shared[1:3, 3:].max() < 0.05 and probs[5:].sum() < 0.1
    assert shared[3, 4] > 0.95 if information > 1 else 0.05 < probs[3].sum() < 0.95


def changed_spreads(rows):
    """The (E, k) shifts that stand for (E, rows, k) values with means of 0. The first environment is the control."""
    count, size, k = rows.shape
    environment, none = torch.arange(count).repeat_interleave(size), torch.zeros(count)
    spreads = Spreads.of(rows.flatten(0, 1), environment, torch.zeros(count, k, k), torch.arange(count) == 0)
    return spreads.in_place_of(torch.zeros(count, k), none + 1 / size, none)


def test_a_change_of_variance_points_along_its_latent_even_if_that_loses_a_parent():
    """The coordinates are the noise terms. The first latent causes the second, with a weight of 0.8."""
    rows = torch.randn(4, 3000, 5)
    rows[1, :, 0] *= 2
    rows[2, :, 1] = 2 * rows[2, :, 1] - 0.8 * rows[2, :, 0]
    found = changed_spreads(rows)
    assert not found[[0, 3]].any()
    assert (found[1:3] / found[1:3].norm(dim=1, keepdim=True)).diagonal().abs().min() > 0.97


@pytest.mark.parametrize("size", [3, 30, 300])
def test_heavy_tails_pass_for_no_change_of_variance(size):
    rows = torch.distributions.StudentT(5.0).sample((200, size, 4)) * 0.6**0.5
    assert changed_spreads(rows).any(1).sum() <= 2
