from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from scipy import stats

from pyro_crl import Model
from pyro_crl._model.families import terms_of
from pyro_crl._model.guide import Guide, log_density
from pyro_crl._model.noise_shapes import SplineNoise
from pyro_crl._model.terms import ON

CHAIN = [[0, 1], [0, 0]]
FIRST = torch.zeros(1, dtype=torch.long)


@pytest.fixture(params=["location_scale", "flow"])
def mechanisms(request):
    return request.param


def bent(mechanisms, graph=CHAIN):
    """A model of observed latents, and a guide far from linear."""
    model = Model(len(graph), graphs=[graph], mechanisms=mechanisms, mixing="identity").double()
    guide = Guide(model, model._mechanisms.guide(1, len(graph) + 1)).requires_grad_(False)
    for parameter in guide.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    return model, guide


def law(model, guide, e):
    index = FIRST[:, None]
    return model._mechanisms.latents(
        guide._mechanisms.centre(index, index + e), model.graphs[index], model.targets[index + e, 0]
    )


@pytest.mark.parametrize("e", [0, 2])
def test_the_density_sums_to_one_and_is_that_of_the_samples(mechanisms, e):
    model, guide = bent(mechanisms)
    axis = torch.linspace(-14, 14, 700).double()
    grid = torch.cartesian_prod(axis, axis)
    mass = log_density(model, guide, grid, e, FIRST)[0].exp() * (axis[1] - axis[0]) ** 2
    assert mass.sum().item() == pytest.approx(1, abs=0.005)
    z = law(model, guide, e).expand((1, 40_000)).sample()[0]
    for statistic in (lambda v: v[:, 1].tanh(), lambda v: v.prod(1).tanh(), lambda v: v.sum(1).cos()):
        assert statistic(z).mean().item() == pytest.approx((mass @ statistic(grid)).item(), abs=0.015)


def test_a_latent_depends_on_its_parents_alone_and_a_target_on_none(mechanisms):
    graph = np.array([[0, 1, 0], [0, 0, 1], [0, 0, 0]], bool)
    model, guide = bent(mechanisms, graph)
    for e, targeted in enumerate(model.targets[:, 0].numpy()):
        z = torch.randn(1, 1, 3).double()
        own, others = (
            x.view(3, 3) for x in torch.autograd.functional.jacobian(law(model, guide, e).terms, (z, z))
        )
        assert np.array_equal(own != 0, np.eye(3)) and np.array_equal(others.T != 0, graph & ~targeted)


def test_a_mirrored_latent_has_the_mirrored_mechanism():
    terms, targeted = (
        terms_of("flow", 3).to(torch.zeros(()).double()),
        torch.tensor([False, True, False]),
    )
    (residual, z), coefficients = torch.randn(2, 50, 3).double(), torch.randn(len(terms), 8).double() / 2
    scale, shift = torch.tensor([[-0.5, 3, -2], [1, -2, 0]]).double()
    moved = replace(terms, units=torch.stack([shift, 1 / scale]))
    noise, log_slope, _ = terms.to_noise(residual, z, coefficients, targeted)
    found = moved.to_noise(scale.sign() * residual, scale * z + shift, coefficients, targeted)
    torch.testing.assert_close(found[:2], (scale.sign() * noise, log_slope))
    back = moved.from_noise(found[0], scale * z + shift, coefficients, targeted)
    torch.testing.assert_close(back, scale.sign() * residual)


def test_the_slopes_are_those_of_autograd():
    terms, targeted = (
        terms_of("flow", 3).to(torch.zeros(()).double()),
        torch.tensor([False, True, False]),
    )
    terms = replace(terms, units=torch.tensor([[0.3, -1, 0], [0.5, -2, 1]]).double())
    (residual, z), coefficients = torch.randn(2, 1, 3).double(), torch.randn(len(terms), 8).double() / 2
    _, log_slope, cross = terms.to_noise(residual, z, coefficients, targeted)
    own, others = torch.autograd.functional.jacobian(
        lambda *x: terms.to_noise(*x, coefficients, targeted)[0], (residual, z)
    )
    torch.testing.assert_close(own.view(3, 3), log_slope[0].exp().diag())
    torch.testing.assert_close(others.view(3, 3), own.view(3, 3) @ cross[0])


def test_the_basis_is_that_of_saved_files():
    terms, z = terms_of("flow", 3), torch.tensor([[0.5, -1.0, 2.0]])
    coefficients = torch.arange(len(terms) * 8.0).cos().view(-1, 8) / 2
    noise = terms.to_noise(z.flip(1), z, coefficients, torch.tensor([True, False, False]))[0]
    assert noise[0].tolist() == pytest.approx([1.8386, -1.9331, 1.3724], abs=1e-3)


def test_the_prior_leaves_most_terms_off(mechanisms):
    model = Model(3, mechanisms=mechanisms, mixing="identity")
    trace = pyro.poutine.trace(model).get_trace(rows=5)
    assert trace.log_prob_sum().isfinite() and trace.nodes["x"]["value"].shape == (4, 5, 3)
    on = trace.nodes["curves"]["fn"].sample((2000,)).norm(dim=-1) > 0.02
    assert on.float().mean().item() == pytest.approx(ON, abs=0.01)


def test_zero_weights_are_a_standard_normal(mechanisms):
    model, guide = bent(mechanisms)
    for parameter in guide.parameters():
        parameter.zero_()
    z = 3 * torch.randn(50, 2).double()
    assert log_density(model, guide, z, 0, FIRST)[0].numpy() == pytest.approx(stats.norm.logpdf(z).sum(1))


def test_noise_is_inverted_far_into_its_tails():
    noise = SplineNoise().double()
    value, shape = torch.linspace(-9, 9, 200).double(), torch.randn(SplineNoise.size, 200).double()
    torch.testing.assert_close(noise.inverse(noise(value, shape)[0], shape), value)
