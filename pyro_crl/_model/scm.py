"""The joint law of the latents, as one mechanism each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy as shallow_copy
from typing import Self

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.quasirandom import SobolEngine

POINTS = 1024  # a budget: quasi-random rows over which an influence is averaged
NODES = 64  # a budget: values of the cause that stand for its marginal
REACH = 3.3  # normal scores that they span, which hold 99.9% of it


class SCM(TorchDistribution, ABC):
    """Each latent is an increasing function of a standard normal noise term, given its parents.

    Values are (..., rows, n). Latent j's mechanism reads ``value[..., j]``, and takes its parents from ``parents``.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(self, batch_shape: torch.Size, like: Tensor) -> None:
        """``like`` has the latents' dtype and device, and n as its last dimension."""
        self._like = like
        super().__init__(batch_shape, like.shape[-1:], validate_args=False)

    @abstractmethod
    def to_noise(self, value: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """The noise terms, and the logarithm of each one's slope in its own latent."""

    @abstractmethod
    def from_noise(self, noise: Tensor, parents: Tensor) -> Tensor: ...

    def terms(self, value: Tensor, parents: Tensor) -> Tensor:
        """The log-density of each latent given its parents. The graph may have cycles."""
        noise, log_slope = self.to_noise(value, parents)
        return torch.addcmul(log_slope - math.log(2 * math.pi) / 2, noise, noise, value=-0.5)

    def unmix(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The noise terms, and the log-determinant of the map to them."""
        noise, log_slope = self.to_noise(value, value)
        return noise, log_slope.sum(-1)

    def slopes(self) -> Tensor:
        """(..., n, n): of the linear mechanisms' residuals in the latents, if the SCM has such a part."""
        raise NotImplementedError

    def solve(self, noise: Tensor) -> Tensor:
        """The latents that have these noise terms."""
        latents = torch.zeros_like(noise)
        for _ in range(self.event_shape[0]):  # each pass settles one more generation
            latents = self.from_noise(noise, latents)
        return latents

    def log_prob(self, value: Tensor) -> Tensor:
        return self.terms(value, value).sum(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.solve(self._like.new_empty(self.shape(torch.Size(sample_shape))).normal_())

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:  # type: ignore[override]
        wider = shallow_copy(self)  # the parameters broadcast, and are not repeated for each row
        wider._batch_shape = torch.Size(batch_shape)
        return wider

    def influences(self, edges: Tensor) -> Tensor:
        """The (n, n) causal influences in nats, of one unbatched SCM whose parents are these ``edges``.

        That of i on j is E log p(v_j | parents) / ∫ p(v_j | parents) p(v_i) dv_i. The mean is over quasi-random rows,
        and the integral over order statistics of the cause, so a monotone map of each latent changes nothing.
        """
        n = len(edges)
        uniform = SobolEngine(n, scramble=True, seed=0).draw(POINTS, dtype=torch.float64)
        latents = self.solve(torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).to(self._like))
        scores = torch.linspace(-REACH, REACH, NODES).to(latents)
        nodes = latents.sort(0).values[(torch.special.ndtr(scores) * POINTS).long()]
        log_weights = (-scores.square() / 2).log_softmax(0)[:, None, None]
        own, result = self.terms(latents, latents), latents.new_zeros(n, n)
        for i in edges.any(1).nonzero()[:, 0].tolist():
            parents = latents.repeat(NODES, 1, 1)
            parents[..., i] = nodes[:, i, None]
            ratio = (self.terms(latents, parents) - own + log_weights).logsumexp(0).exp()
            # The row's own cause has a share too, which bounds the error where the nodes are too coarse.
            result[i] = -(ratio + (1 - ratio) / POINTS).log().mean(0)
        return result.clamp(min=0) * edges
