"""The amortised guide over a noisy row's code."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from .perceptron import WIDTH, Perceptron

AXES = 48  # a budget: principal axes that it reads, beside the n directions that the codes start from
CLIP = 12.0  # standard deviations of a column, so that no lone reading saturates the network
FIRST_LOG_SCALE = -2.0  # of the guide


class Encoder(nn.Module):
    """q(code | row, environment), a Gaussian. Environment E stands for one that is not known."""

    down: Tensor

    def __init__(self, n_environments: int, d: int, n: int) -> None:
        super().__init__()
        self.unknown, self.n = n_environments, n
        self.register_buffer("down", torch.zeros(d, n + min(d, AXES)))
        inputs = self.down.shape[1] + n_environments + 1
        self.linear = nn.Parameter(torch.eye(n, inputs)[None])
        self.network = Perceptron(inputs, WIDTH, WIDTH, n + n * n)

    def features(self, standard: Tensor) -> Tensor:
        return standard.clamp(-CLIP, CLIP) @ self.down

    def forward(self, features: Tensor, environment: Tensor | None = None) -> dist.MultivariateNormal:
        """``environment`` broadcasts against the rows."""
        if environment is None:
            environment = features.new_full((), self.unknown, dtype=torch.long)
        label = one_hot(environment, self.unknown + 1).to(features).expand(*features.shape[:-1], -1)
        inputs = torch.cat([features, label], -1)
        shift, spread = self.network(inputs).tensor_split([self.n], -1)
        spread = spread.unflatten(-1, (self.n, self.n))
        scales = (spread.diagonal(dim1=-2, dim2=-1) + FIRST_LOG_SCALE).clamp(-9, 3).exp()
        factor = (spread.tril(-1) + spread.new_ones(self.n).diag()) * scales[..., None, :]
        return dist.MultivariateNormal(inputs @ self.linear[0].T + shift, scale_tril=factor)
