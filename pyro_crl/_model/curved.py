"""Linear mechanisms with further terms: their prior, and a guide."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from .curves import Curves
from .linear import LinearGaussian, LinearGuide, LinearSCM, ScaleMixture
from .mechanisms import Kind
from .scm import SCM
from .terms import TERM_SCALES, Terms

STATE = ("role", "child", "parents", "units")  # of the terms


class CurvedSCM(SCM):
    """The terms act on the residuals of a linear SCM."""

    def __init__(self, linear: LinearSCM, terms: Terms, coefficients: Tensor, targeted: Tensor) -> None:
        self.linear, self.further, self.arguments = linear, terms, (coefficients, targeted)
        super().__init__(torch.broadcast_shapes(linear.batch_shape, coefficients.shape[:-2]), linear.offset)

    def to_noise(self, value: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        residual, log_slope = self.linear.to_noise(value, parents)
        noise, own, _ = self.further.to_noise(residual, parents, *self.arguments)
        return noise, log_slope + own

    def from_noise(self, noise: Tensor, parents: Tensor) -> Tensor:
        residual = cast(Curves, self.further).from_noise(noise, parents, *self.arguments)
        return self.linear.from_noise(residual, parents)

    def unmix(self, value: Tensor) -> tuple[Tensor, Tensor]:
        noise, log_slope, cross = self.further.to_noise(
            self.linear.to_noise(value, value)[0], value, *self.arguments
        )
        return noise, log_slope.sum(-1) + self.log_det(self.linear.slopes() + cross)

    def log_det(self, slopes: Tensor) -> Tensor:
        """Of each row's (n, n) slopes of the residuals. The graph may have cycles."""
        return torch.linalg.slogdet(slopes)[1]


class BlockMixture(ScaleMixture):
    """(G, B) normals, of which each row shares one of some scales, with (G, scales) probabilities."""

    def __init__(self, scales: Tensor, shares: Tensor, size: int) -> None:
        self.scales, self.shares = scales, shares
        dist.TorchDistribution.__init__(
            self, torch.Size(), torch.Size([len(shares), size]), validate_args=False
        )

    @property
    def support(self) -> dist.constraints.Constraint:  # type: ignore[override]
        return dist.constraints.independent(dist.constraints.real, 2)

    @property
    def mean(self) -> Tensor:
        return self.scales.new_zeros(self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        variances, squares = self.scales.square(), value.square().sum(-1, keepdim=True)
        each = (
            self.shares.log() - (value.shape[-1] * (2 * math.pi * variances).log() + squares / variances) / 2
        )
        return each.logsumexp(-1).sum(-1)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        scales = self.scales[dist.Categorical(self.shares).sample(torch.Size(sample_shape))]
        return scales[..., None] * scales.new_empty(self.shape(torch.Size(sample_shape))).normal_()


class Curved(LinearGaussian):
    """The linear prior, and a site ``curves`` for the terms' coefficients.

    If they are known to be ``on``, their prior is conditioned on that.
    """

    scm = CurvedSCM
    units: Tensor
    scales: Tensor
    shares: Tensor

    def __init__(self, kind: Kind, terms: Terms, on: bool = False) -> None:
        super().__init__(terms.parents.shape[1])
        self.kind, self._terms, shares = kind, terms, terms.shares[:, on:]
        for name in STATE:
            self.register_buffer(name, getattr(terms, name).clone())
        self.register_buffer("scales", shares.new_tensor(TERM_SCALES[on:]), persistent=False)
        self.register_buffer("shares", shares / shares.sum(1, keepdim=True), persistent=False)

    @property
    def terms(self) -> Terms:
        """With the module's buffers, wherever those have been moved to."""
        if any(getattr(self._terms, name) is not getattr(self, name) for name in STATE):
            self._terms = replace(self._terms, **{name: getattr(self, name) for name in STATE})
        return self._terms

    def base(self) -> dict[str, Tensor]:
        prior = BlockMixture(self.scales, self.shares, self.terms.size)
        return super().base() | {"curves": pyro.sample("curves", prior)}

    def latents(self, parameters: dict[str, Tensor], graph: Tensor, targeted: Tensor) -> CurvedSCM:  # type: ignore[override]
        terms = self.terms
        coefficients = parameters["curves"] * terms.acting(graph)[..., None]
        return self.scm(super().latents(parameters, graph, targeted), terms, coefficients, targeted)

    def guide(self, copies: int, n_environments: int) -> "CurvedGuide":
        return CurvedGuide(copies, n_environments, self.terms).to(self.ones)


class CurvedGuide(LinearGuide):
    """With a point estimate of the terms' coefficients."""

    def __init__(self, copies: int, n_environments: int, terms: Terms) -> None:
        super().__init__(copies, n_environments, terms.parents.shape[1])
        self.curves = nn.Parameter(torch.zeros(copies, len(terms), terms.size))

    def centre(self, copy: Tensor, environment: Tensor) -> dict[str, Tensor]:
        return super().centre(copy, environment) | {"curves": self.curves[copy]}

    def base(self, copy: Tensor, graph: Tensor) -> None:
        super().base(copy, graph)
        pyro.sample("curves", dist.Delta(self.curves[copy], event_dim=2))
