import numpy as np
import pytest
import torch

from pyro_crl._model.linear import LinearSCM
from pyro_crl._model.scm import SCM

WEIGHTS = torch.tensor([[0, 0.4, -1.5], [0, 0, 3.0], [0, 0, 0]]).double()
SCALES = torch.tensor([1.2, 0.7, 1.0]).double()
LINEAR = LinearSCM(WEIGHTS.T[None], torch.tensor([[1.0, -2.0, 0.5]]).double(), SCALES[None] ** -2)


class Warped(SCM):
    """The same system, with each latent v seen as sinh v."""

    def __init__(self):
        super().__init__(LINEAR.batch_shape, SCALES)

    def to_noise(self, value, parents):
        noise, log_slope = LINEAR.to_noise(value.asinh(), parents.asinh())
        return noise, log_slope - value.square().log1p() / 2

    def from_noise(self, noise, parents):
        return LINEAR.from_noise(noise, parents.asinh()).sinh()


def closed_form():
    variances = torch.tensor([1.2**2, 0.4**2 * 1.2**2 + 0.7**2, 0]).double()
    return (WEIGHTS**2 * variances[:, None] / SCALES**2).log1p() / 2


def test_linear_influences_are_the_closed_form():
    torch.testing.assert_close(LINEAR.influences(WEIGHTS != 0), closed_form())


def test_the_general_estimate_of_influences_agrees_with_it():
    assert SCM.influences(LINEAR, WEIGHTS != 0).numpy() == pytest.approx(closed_form().numpy(), rel=0.03)


def test_a_monotone_map_of_each_latent_leaves_influences_unchanged():
    torch.testing.assert_close(Warped().influences(WEIGHTS != 0), SCM.influences(LINEAR, WEIGHTS != 0))


@pytest.mark.parametrize("scm", [LINEAR, Warped()])
def test_solving_inverts_the_map_to_noise(scm):
    noise = torch.randn(20, 3).double()
    latents = scm.solve(noise)
    assert np.allclose(scm.to_noise(latents, latents)[0], noise)
