from dataclasses import replace

import numpy as np
import pytest
import torch

from pyro_crl import Simulation, simulate
from pyro_crl._inference.initialise.noise.bends import Bends
from pyro_crl._inference.initialise.noise.estimates import Estimates
from pyro_crl._inference.laplace.noisy import approximate_noisy
from pyro_crl._inference.laplace.terms import one_way
from pyro_crl._inference.rows import Rows
from pyro_crl._inference.training import Stage
from pyro_crl._model.basis import Role
from pyro_crl._model.curves import Curves
from pyro_crl._model.families import terms_of
from pyro_crl._model.noisy import Variational


def test_behind_linear_instruments_the_estimates_are_least_squares_whatever_the_guide():
    model, codes = Variational(2, 6, 2).double(), torch.randn(2, 4000, 2).double()
    model.instruments.linear.data.normal_()
    model.instruments.noise.data[..., 3] = -5  # normal tails
    model.instruments.shared.data.mul_(0.3)
    model.encoder.down.normal_()
    model.requires_grad_(False)
    law = model.readings(codes)
    rows = Rows.split(list(law.sample()))
    found = Estimates.of(model, rows, replace(rows, values=codes.flatten(0, 1).float()))

    slopes, level = model.instruments.linear[0].tensor_split([2], 1)
    scale = law.scale[0, 0]
    weighted = slopes.T @ (scale[:, None] * (torch.eye(6) + law.shared @ law.shared.T) * scale).inverse()
    error = (weighted @ slopes).inverse()
    exact = (rows.values - level.T) @ (error @ weighted).T
    torch.testing.assert_close(found.codes.values, exact.float(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(found.error, error, atol=0.05 * error.max().item(), rtol=0)


def test_a_latent_is_as_straight_as_the_straightest_columns_that_measure_it():
    a, b = (codes := torch.randn(20_000, 2).double()).T
    signal = torch.stack([a, b + a.square() / 2, b + b.square() / 2, a + b.square()], 1)
    bends = Bends.of(codes, signal, torch.full((4,), 1e-3), len(codes))
    straight, bent = bends.amplitudes(torch.eye(2))
    assert straight < 0.03 and bent == 1


def link_under_noise(weight, unmixed, graphs_of, rng, uniform=False):
    """The probability of a link, if two latents are measured with an error that correlates."""
    truth = simulate(2, rows=4000, weights=[[0, weight], [0, 0]], targets=np.eye(3, 2, -1), seed=3)
    latents = np.stack(list(truth.latents.values()))
    if uniform:
        latents = rng.uniform(-1, 1, latents.shape) * 3**0.5 + 7 * truth.targets[:, None]
    mode, drawn = unmixed(Simulation({}, dict(enumerate(latents)), truth.weights, truth.targets), "auto")
    root = torch.tensor([[0.7, 0.0], [0.6, 0.3]])
    codes = replace(drawn, values=drawn.values + torch.randn_like(drawn.values) @ root.T)
    exact = drawn.values.double()
    estimates = Estimates(
        codes, (root @ root.T).double(), Bends.of(exact, exact, torch.full((2,), 0.01), len(exact))
    )
    possible, stage = terms_of("auto", 2).to(exact), Stage("", 0, 0, 0, progress=False)
    return graphs_of(approximate_noisy(mode, possible, estimates, drawn, 1, stage)[0]).edges[0]


@pytest.mark.parametrize("uniform", [False, True])
def test_noise_that_correlates_is_no_link_and_does_not_leave_the_prior(
    uniform, unmixed, graphs_of, rng, unvalidated
):
    assert link_under_noise(0.0, unmixed, graphs_of, rng, uniform).sum() < 0.3


def test_an_edge_and_its_direction_are_found_through_that_noise(unmixed, graphs_of, rng, unvalidated):
    assert link_under_noise(0.8, unmixed, graphs_of, rng)[0, 1] > 0.95


def test_of_curves_both_ways_those_of_the_direction_with_more_are_kept():
    terms = Curves.all(3, [Role.MEAN, Role.SCALE, Role.SHAPE])
    fewer = (terms.role == Role.SCALE) & terms.edges[:, 1, 0]
    assert len(one_way(terms)) == len(terms)
    kept = one_way(terms[~fewer])
    assert kept.edges.sum(0).tolist() == [[0, 2, 2], [0, 0, 2], [2, 2, 0]]
    assert (kept.role == Role.SHAPE).sum() == 3
