"""Linear mechanisms with further terms: their prior, and a guide."""

from dataclasses import replace
from typing import cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from .curves import Curves
from .linear import LinearGaussian, LinearGuide, LinearSCM
from .mechanisms import Kind
from .residual import FOLD_PENALTY
from .scale_mixtures import BlockMixture, ScaleMixture, as_scale_mixture
from .scm import SCM
from .sites import PriorHook, Sites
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

    def slopes(self) -> Tensor:
        return self.linear.slopes()

    def log_det(self, slopes: Tensor) -> Tensor:
        """Of each row's (n, n) slopes of the residuals. With cycles, the terms may fold the map to the noise terms."""
        sign, log_det = torch.linalg.slogdet(slopes)
        return torch.where(sign == torch.linalg.slogdet(self.slopes().detach())[0], log_det, -FOLD_PENALTY)


class Curved(LinearGaussian):
    """The linear prior, and a site ``curves`` for the terms' coefficients."""

    scm = CurvedSCM
    units: Tensor
    scales: Tensor
    shares: Tensor

    def __init__(self, kind: Kind, terms: Terms) -> None:
        super().__init__(terms.parents.shape[1])
        self.kind, self._terms = kind, terms
        for name in STATE:
            self.register_buffer(name, getattr(terms, name).clone())
        self.register_buffer("scales", terms.units.new_tensor(TERM_SCALES), persistent=False)
        self.register_buffer("shares", terms.shares.clone(), persistent=False)

    @property
    def terms(self) -> Terms:
        """With the module's buffers, wherever those have been moved to."""
        if any(getattr(self._terms, name) is not getattr(self, name) for name in STATE):
            self._terms = replace(self._terms, **{name: getattr(self, name) for name in STATE})
        return self._terms

    def base(self, prior: PriorHook) -> Sites:
        """A subclass's prior of the terms is taken as a mixture of normals, so that a term's entries share a scale."""
        rows = as_scale_mixture(
            "curves", prior("curves", ScaleMixture(self.scales, self.shares)), self.scales
        )
        law = BlockMixture(rows.expand((len(self.shares),)), self.terms.size)
        return super().base(prior) | {"curves": pyro.sample("curves", law)}

    def latents(self, parameters: Sites, graph: Tensor, targeted: Tensor) -> SCM:
        terms, linear = self.terms, self.linear(parameters, graph, targeted)
        if not len(terms):
            return linear
        return self.scm(linear, terms, parameters["curves"] * terms.acting(graph)[..., None], targeted)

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
