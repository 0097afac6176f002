import numpy as np
import pytest
import torch

from pyro_crl import simulate
from pyro_crl._inference.initialise.bfgs import minimise
from pyro_crl._inference.initialise.matching import perfect_targets
from pyro_crl._inference.initialise.pairs import contrast, find_pairs
from pyro_crl._inference.initialise.targets import cover_targets

EYE = np.eye(4, 3, dtype=bool)  # row 3 targets nothing


def system(targets, seed, **arguments):
    rng = np.random.default_rng(seed)
    means = rng.choice([-1, 1], targets.shape) * rng.uniform(1, 3, targets.shape)
    return simulate(3, rows=3000, targets=targets, seed=seed, **{"intervened_means": means} | arguments)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("targets", "changes", "arguments"),
    [
        (EYE[[3, 2, 3, 0, 2, 1, 0, 0, 3]], {}, {}),
        (EYE[[3, 1, 1, 2]], {}, {}),
        (EYE[[3, 2, 0, 1]], {"intervened_means": 0, "intervened_scales": 3}, {}),
        (
            EYE[[3, 0, 1, 1, 2, 2]] | EYE[[3, 1, 3, 2, 3, 3]] | np.eye(6, 3, -5, dtype=bool),
            {},
            {"max_targets": 2},
        ),
        (EYE[[0, 1, 2, 1, 0, 2]], {}, {"observational": None, "pairs": [(0, 4), (1, 3), (2, 5)]}),
    ],
    ids=["repeated and null", "untargeted", "variance only", "double", "paired"],
)
def test_targets_are_found_without_a_graph(targets, changes, arguments, seed, linearly_mixed):
    problem = linearly_mixed(system(targets, seed, **changes), **arguments)
    assert sorted(problem.layout.targets.T.tolist()) == sorted(targets.T.tolist())


def test_a_bend_in_one_environment_is_no_second_target(linearly_mixed):
    targets = np.vstack([EYE[[3, 0, 1, 2]], [True, True, False]])
    truth = system(targets, 0, weights=[[0, 0, 0], [0, 0, 1], [0, 0, 0]])
    truth.latents[1][:, 2] += 0.4 * truth.latents[1][:, 1]
    problem = linearly_mixed(truth, max_targets=2)
    assert problem.layout.targets.sum(1).tolist() == [0, 2, 1, 1, 2]
    assert np.array_equal(perfect_targets(problem.moments, problem.layout).targets, targets)


def test_a_cover_moves_a_spare_environment_and_no_null_one(linearly_mixed):
    problem = linearly_mixed(system(EYE[[3, 1, 3, 1, 2]], 0))
    targets = cover_targets(problem.moments, problem.layout, 1)[0].targets
    assert targets.sum(0).tolist() == [1, 1, 1] and targets.sum(1).tolist() == [0, 1, 0, 1, 1]


@pytest.mark.parametrize("hit", [[3, 0, 1, 2], [3, 0, 3, 2]])
def test_there_is_no_cover_without_need_or_means(hit, linearly_mixed):
    problem = linearly_mixed(system(EYE[hit], 0))
    assert cover_targets(problem.moments, problem.layout, 1) is None


def test_a_pair_pools_its_evidence(linearly_mixed):
    layout = linearly_mixed(system(EYE[[3, 0, 1, 2, 2]], 0), pairs=[(3, 4)]).layout
    gains = torch.zeros(1, 5, 3).double()
    gains[0, 3:, 0] = torch.tensor([1.5, 0.5])
    probs = layout.weigh(gains @ layout.candidates.T.double()).softmax(-1)[0] @ layout.candidates.double()
    expected = torch.tensor([2.0, 0, 0]).double().softmax(0)
    torch.testing.assert_close(probs[3:], expected.expand(2, -1))
    assert not probs[0].any() and probs[1].tolist() == pytest.approx([1 / 6] * 3)


def test_a_pair_points_at_its_target_whatever_the_mechanisms(linearly_mixed):
    means = np.repeat([[-1.0], [1.5]], 3, 0) * np.ones(3)
    truth = system(EYE[[0, 1, 2] * 2], 1, intervened_means=means, mechanisms="location_scale")
    problem = linearly_mixed(truth, observational=None, pairs=[(0, 3), (1, 4), (2, 5)])
    y = problem.rows.values.view(1, 6, -1, 3).mT
    pairs = y[0, find_pairs(problem.layout.groups)]
    heads = minimise(lambda w, which: contrast(pairs[which], w), torch.zeros(3, 4).double(), 1e-7, 300)
    hit = problem.layout.targets[:3].int().argmax(1)
    correlations = torch.cat([heads[:, :3] @ problem.rows.values.T, problem.latents.T[hit]]).corrcoef()
    assert correlations[:3, 3:].diagonal().abs().min() > 0.995
