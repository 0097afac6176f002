"""What noisy instruments read, given a row's n-dimensional code.

    x = f(code) + s ⊙ sinh(κ g) / κ        g ~ N(0, I + L Lᵀ)

f is a linear map plus a network. Each column's scale s is a floor plus a part that grows with its own signal,
κ makes its tails heavy, and L is the noise that columns share. Columns are standardised.
"""

import math
from collections.abc import Sequence
from copy import copy

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor, nn

from .perceptron import WIDTH, Perceptron

FACTORS = 12  # of shared noise; a budget
GAIN = 3.0  # of the noise's parameters, which have further to go than a network's


class Instruments(nn.Module):
    """Buffers: the (d,) least scale of the noise, which (E, d) columns are clamped, and to what."""

    floor: Tensor
    clamped: Tensor
    clamps: Tensor

    def __init__(self, n_environments: int, d: int, n: int) -> None:
        super().__init__()
        self.linear = nn.Parameter(torch.zeros(1, d, n + 1))
        self.network = Perceptron(n, WIDTH, WIDTH, d)
        self.noise = nn.Parameter(torch.tensor([0.0, 0.0, 0.2, -0.5]).repeat(1, d, 1))
        self.shared = nn.Parameter(torch.randn(1, d, min(d, FACTORS)) / math.sqrt(d))
        self.register_buffer("floor", torch.zeros(d))
        self.register_buffer("clamps", torch.zeros(n_environments, d))
        self.register_buffer("clamped", torch.zeros(n_environments, d, dtype=torch.bool))

    def straight(self, code: Tensor) -> Tensor:
        """The linear part of f."""
        return code @ self.linear[0, :, :-1].T + self.linear[0, :, -1]

    def signal(self, code: Tensor) -> Tensor:
        return self.straight(code) + self.network(code)

    def readings(self, signal: Tensor, environments: Tensor | slice = slice(None)) -> "Readings":
        """For a (..., environments, rows, d) signal."""
        level, slope, offset, tails = self.noise[0].T
        growth = torch.addcmul(GAIN * offset, GAIN * slope, signal)
        clamps = torch.where(self.clamped, self.clamps, torch.nan)[environments, None]
        base = (2 * level).exp()
        scale = torch.addcmul(base + self.floor.square(), base, growth.square()).sqrt()
        return Readings(signal, scale, (GAIN * tails).exp(), GAIN * self.shared[0], clamps)


class Readings(TorchDistribution):
    """The law above. A missing or clamped value has no part in the density. ``clamps`` is NaN elsewhere."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(self, signal: Tensor, scale: Tensor, tails: Tensor, shared: Tensor, clamps: Tensor) -> None:
        self.signal, self.scale, self.tails, self.shared, self.clamps = signal, scale, tails, shared, clamps
        super().__init__(signal.shape[:-1], signal.shape[-1:], validate_args=False)

    def in_units(self, mean: Tensor, scale: Tensor) -> "Readings":
        """The law of mean + scale · x."""
        return Readings(
            mean + scale * self.signal,
            scale * self.scale,
            self.tails,
            self.shared,
            mean + scale * self.clamps,
        )

    def clamping(self, clamps: Tensor | float) -> "Readings":
        """The same law with other clamps."""
        other = copy(self)
        other.clamps = torch.zeros_like(self.clamps) + clamps
        return other

    def log_prob(self, value: Tensor) -> Tensor:
        free = self.clamps.isnan()
        if not value.is_cpu or value.isnan().any():  # a GPU would wait for the answer
            free, value = free & ~value.isnan(), value.nan_to_num()
        return self.given(value, free)[0]

    def given(self, value: Tensor, free: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-density of the ``free`` values, and R and m: given those, the shared sources are N(Rᵀ m, Rᵀ R)."""
        free = free.to(value)
        stretched = (value - self.signal) * (self.tails * free) / self.scale
        root = (stretched.square() + 1).sqrt()
        normal = (stretched.abs() + root).log().copysign(stretched) / self.tails  # asinh, which is far slower
        each = torch.addcmul((root * self.scale).log(), normal, normal, value=0.5) + math.log(2 * math.pi) / 2

        eye = value.new_ones(self.shared.shape[1]).diag()
        among = (free @ (self.shared[:, :, None] * self.shared[:, None]).flatten(1)).unflatten(-1, eye.shape)
        factor = torch.linalg.cholesky_ex(among + eye)[0]
        inverse = torch.linalg.solve_triangular(factor, eye, upper=False)
        explained = (inverse * (normal @ self.shared)[..., None, :]).sum(-1)
        log_det = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return explained.square().sum(-1) / 2 - log_det - (each * free).sum(-1), inverse, explained

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        factors = self.signal.new_empty(*shape[:-1], self.shared.shape[1]).normal_()
        normal = self.signal.new_empty(shape).normal_() + factors @ self.shared.T
        value = self.signal + self.scale * (self.tails * normal).sinh() / self.tails
        return torch.where(self.clamps.isnan(), value, self.clamps)
