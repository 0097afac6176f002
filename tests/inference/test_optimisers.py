import pytest
import torch

from pyro_crl._inference.initialise.bfgs import minimise
from pyro_crl._inference.optimiser import Soap
from pyro_crl._inference.training import Diverged, Stage, train


def test_bfgs_solves_a_batch_of_rosenbrock_problems():
    a = torch.linspace(-1.5, 1.5, 7).double()

    def loss(x, which):
        return (a[which] - x[:, 0]) ** 2 + 100 * (x[:, 1] - x[:, 0] ** 2) ** 2

    found = minimise(loss, torch.randn(7, 2).double(), 1e-14, 300)
    torch.testing.assert_close(found, torch.stack([a, a**2], 1), atol=1e-4, rtol=0)


def test_soap_solves_an_ill_conditioned_problem_beside_a_copy_that_is_nan():
    x = torch.nn.Parameter(torch.zeros(2, 1, 4))
    stretch = torch.linalg.qr(torch.randn(4, 4)).Q * torch.tensor([100, 10, 1, 0.3])
    optimiser = Soap([x])
    for step in range(600):
        (((x - 1) @ stretch).square().sum((1, 2)) * torch.tensor([1, torch.nan])).sum().backward()
        optimiser.step(0.05 * (1 - step / 600))
    torch.testing.assert_close(
        x.data, torch.tensor([1.0, 0.0])[:, None, None].expand(2, 1, 4), atol=0.02, rtol=0
    )


class Bowl(torch.nn.Module):
    def __init__(self, accident_at=None):
        super().__init__()
        self.x = torch.nn.Parameter(torch.zeros(2, 1, 1))
        self.steps, self.accident_at = 0, accident_at

    def each(self):
        return (self.x - 1).square().flatten()

    def loss(self):
        self.steps += 1
        if self.steps == self.accident_at:
            self.x.data[1] = 1e4
        return self.each().sum()


def test_a_stage_stops_once_it_has_converged():
    bowl = Bowl()
    assert train(bowl, bowl.loss, bowl.each, Stage("", 0.05, 10_000, 1e-3, False)).max() < 1e-4
    assert bowl.steps < 1000


@pytest.mark.parametrize("accident_at", [20, 290])
def test_a_copy_that_blows_up_is_brought_back(accident_at):
    bowl = Bowl(accident_at)
    train(bowl, bowl.loss, bowl.each, Stage("", 0.05, 300, 0, False))
    assert bowl.each().max() < 0.01


def test_a_stage_that_is_never_finite_raises():
    bowl = Bowl()
    with pytest.raises(Diverged):
        train(bowl, bowl.loss, lambda: bowl.each() * torch.nan, Stage("", 0.05, 60, 0, False))
