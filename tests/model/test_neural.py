import numpy as np
import pytest
import torch
from scipy import stats

from pyro_crl import Model
from pyro_crl._model.noise_shapes import SplineNoise
from pyro_crl._model.program import Guide, log_density

CHAIN = [[0, 1], [0, 0]]
FIRST = torch.zeros(1, dtype=torch.long)
pytestmark = pytest.mark.parametrize("mechanisms", ["location_scale", "flow"])


def bent(mechanisms, graph=CHAIN):
    """A model of observed latents, and a guide far from linear."""
    model = Model(len(graph), graphs=[graph], mechanisms=mechanisms, mixing="identity").double()
    guide = Guide(model, model._mechanisms.guide(1, len(graph) + 1)).requires_grad_(False)
    for parameter in guide.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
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


def test_rescaling_is_a_change_of_variables(mechanisms):
    model, guide = bent(mechanisms)
    z, scale, shift = (
        torch.randn(50, 2).double(),
        torch.tensor([0.5, 3]).double(),
        torch.tensor([1, -2]).double(),
    )
    before = [log_density(model, guide, z, e, FIRST) for e in range(3)]
    guide._mechanisms.rescale(model.graphs, scale[None], shift[None])
    after = [log_density(model, guide, scale * z + shift, e, FIRST) + scale.log().sum() for e in range(3)]
    torch.testing.assert_close(after, before)


def test_zero_weights_are_a_standard_normal(mechanisms):
    model, guide = bent(mechanisms)
    for parameter in guide.parameters():
        parameter.zero_()
    z = 3 * torch.randn(50, 2).double()
    assert log_density(model, guide, z, 0, FIRST)[0].numpy() == pytest.approx(stats.norm.logpdf(z).sum(1))


def test_noise_is_inverted_far_into_its_tails(mechanisms):
    noise = bent(mechanisms)[0]._mechanisms.noise
    value, shape = torch.linspace(-9, 9, 200).double(), torch.randn(SplineNoise.size, 200).double()
    torch.testing.assert_close(noise.inverse(noise(value, shape)[0], shape), value)
