"""The mode that stands for all."""

import torch

from pyro_crl._inference.agreement import most_central


def test_the_central_mode_is_the_one_that_the_others_scatter_about(rng):
    sizes, signs = torch.tensor([2.0, 0.5, 0.1, 0.5]), torch.tensor([1, 1, -1, 1])
    latents = torch.as_tensor(rng.normal(size=1000) + sizes[:, None].numpy() * rng.normal(size=(4, 1000)))
    assert most_central((signs[:, None] * latents).corrcoef()[..., None]) == 2


def test_of_two_modes_the_first_is_central_whatever_the_rounding():
    assert most_central(torch.tensor([[0.9999, 0.8], [0.8, 1.0]])[..., None]) == 0
