"""The mixing that all graphs share: each environment's offsets, a normalizing flow, and a residual layer."""

import math
from collections.abc import Sequence
from copy import copy as shallow_copy
from typing import Self

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.nn.functional import logsigmoid

from .flow import Flow
from .linear import OFFSET_SCALE
from .observation import Environment, Observation
from .residual import Residual, invert
from .sites import FittedValues, PriorHook, Sites, sample

NONE = 1e-7  # a prior scale that stands for 0, so that the prior has a density
# The prior on the scale of the offsets, in standard deviations of a column: most instruments hold steady.
OFFSET_SCALES = {NONE: 0.8, 0.03: 0.1, 0.15: 0.1}
# The log-odds of a row being an outlier are normal, so that their share is likely to be from 0.005% to 10%.
OUTLIER_MEAN, OUTLIER_SCALE = -6.0, 2.0
OUTLIER_WIDTH = 2.0  # of the t₄ law of an outlier's code, in standard deviations over all rows
VALUES_AT_ONCE = 1 << 22  # bounds the memory of the residual layer's features


def outlier_density(codes: Tensor) -> Tensor:
    """The log-density of an outlier's (..., n) code."""
    n, width = codes.shape[-1], 4 * OUTLIER_WIDTH**2
    constant = math.lgamma(2 + n / 2) - n / 2 * math.log(math.pi * width)
    return constant - (2 + n / 2) * (codes.square().sum(-1) / width).log1p()


def with_outliers(ordinary: Tensor, outlying: Tensor, log_odds: Tensor) -> tuple[Tensor, Tensor]:
    """From a row's log-density if it is ordinary and if it is an outlier, its log joint density with being each."""
    return ordinary + logsigmoid(-log_odds), outlying + logsigmoid(log_odds)


class Contaminated(TorchDistribution):
    """The latents of given rows, any of which may be an outlier and then has the log-density ``outlying``."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}
    support = dist.constraints.real_vector

    def __init__(self, ordinary: TorchDistribution, outlying: Tensor, log_odds: Tensor) -> None:
        self.ordinary, self.outlying, self.log_odds = ordinary, outlying, log_odds
        shape = torch.broadcast_shapes(ordinary.batch_shape, outlying.shape)
        super().__init__(shape, ordinary.event_shape, validate_args=False)

    def parts(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return with_outliers(self.ordinary.log_prob(value), self.outlying, self.log_odds)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.logaddexp(*self.parts(value))

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Contaminated":  # type: ignore[override]
        return Contaminated(self.ordinary, self.outlying.expand(*batch_shape), self.log_odds)


class Mixing(Observation):
    """z = Θ φ(flow(code − offset)). Rows of no known environment have no offset.

    The site ``unmixing`` is the affine part of Θ, and ``residual`` has the weights of its cosines. Those move the
    latents of the ``first`` estimate, and the affine part acts on the result. Their prior thus favours no linear part,
    and with it no edge, over another. If the flow has several copies, those are at dim −3.

    Attributes:
        first: (..., n, n + 1), the centre of the prior of ``unmixing``.
        scales: (n, K), the prior scale of ``residual``.
        movable: (E,) booleans, false for the one environment that the others' offsets are measured from.
    """

    first: Tensor
    frequencies: Tensor
    scales: Tensor
    movable: Tensor
    table: Tensor

    def __init__(
        self,
        flow: Flow,
        first: Tensor,
        frequencies: Tensor,
        scales: Tensor,
        movable: Tensor,
        fitted: FittedValues | None = None,
    ) -> None:
        super().__init__(flow.n)
        self.flow, self.fitted = flow, fitted or FittedValues()
        self._bound: Sites | None = None
        for name, value in {"frequencies": frequencies, "scales": scales, "movable": movable}.items():
            self.register_buffer(name, value.clone())
        self.register_buffer("first", first.clone(), persistent=False)
        self.register_buffer("table", first.new_tensor(list(OFFSET_SCALES.items())), persistent=False)

    def shared_sites(self, prior: PriorHook) -> Sites:
        # The flow's bends are normal, each with a scale of its own, which that of this prior multiplies.
        bends = prior("flow", dist.Normal(self.table.new_zeros(()), 1.0))
        pyro.factor("flow", -self._of_copies(self._penalty()) / bends.variance)
        outliers = dist.Normal(self.table.new_full((), OUTLIER_MEAN), OUTLIER_SCALE)
        return {
            "unmixing": sample(prior, "unmixing", dist.Normal(self.first, OFFSET_SCALE), 2),
            "residual": sample(prior, "residual", dist.Normal(0.0, self.scales), 2),
            "offset_scale": sample(prior, "offset_scale", dist.Categorical(self.table[:, 1])),
            "outliers": sample(prior, "outliers", outliers),
        }

    def environment_sites(self, prior: PriorHook, sites: Sites) -> Sites:
        scale = self.table[sites["offset_scale"][..., None], 0] * self.table.new_ones(self.flow.n)
        offsets = sample(prior, "offsets", dist.Normal(0.0, scale), 1)
        return {"offsets": offsets * self.movable[sites["environments"], None, None]}

    def given(self, sites: Sites) -> Self:
        bound = shallow_copy(self)
        bound._bound = sites
        return bound

    @property
    def sites(self) -> Sites:
        return self._bound or self.fitted.all()

    def layer(self, y: Tensor) -> Residual:
        """At the flow's output."""
        affine, gain = self.sites["unmixing"], self.first
        affine = affine.squeeze(-3) if affine.dim() > 2 else affine
        if len(self.frequencies):
            gain = affine[..., :-1] @ self.first[..., :-1].inverse()
        return Residual(affine, gain, self.sites["residual"], self.frequencies, y)

    def contaminated(self, latents: TorchDistribution, x: Tensor, log_det: Tensor) -> TorchDistribution:
        return Contaminated(latents, outlier_density(x[..., : self.flow.n]) - log_det, self.sites["outliers"])

    def unmix(self, x: Tensor, graph: Tensor, environment: Environment = None) -> tuple[Tensor, Tensor]:
        y, log_det = self.flowed(x - self._offset(environment))
        layers = map(self.layer, self._split(y))
        z, own = zip(*((layer.latents, layer.log_det()) for layer in layers), strict=True)
        return torch.cat(z, -2), log_det + torch.cat(own, -1)

    def mix(self, z: Tensor, graph: Tensor, environment: Environment = None) -> Tensor:
        shape = torch.broadcast_shapes(z.shape, (1, 1, 1))
        y = torch.cat([invert(self.layer(part), part) for part in self._split(z.flatten(0, -2))])
        codes = self.flow.inverse(y.T[None], self.movable.new_zeros(1, dtype=torch.long))
        return codes.mT.reshape(shape) + self._offset(environment)

    def flowed(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The flow's output for (..., n) codes without their offsets, and its log-determinant."""
        copies = self.flow.copies
        shape = torch.broadcast_shapes(codes.shape, (copies, 1, 1, 1) if copies > 1 else (1, 1, 1))
        y, log_det = self.flow(codes.expand(shape).reshape(copies, -1, shape[-1]).mT)
        return y.mT.reshape(shape), log_det.reshape(shape[:-1])

    def _penalty(self) -> Tensor:
        return self.flow.penalty()

    def _of_copies(self, values: Tensor) -> Tensor:
        return values[:, None, None] if len(values) > 1 else values[0]

    def _offset(self, environment: Environment) -> Tensor | float:
        return 0.0 if environment is None else self.sites["offsets"][..., 0, :][..., environment, :]

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        width = rows[..., :1, 0].numel() * (len(self.frequencies) + self.flow.n) * self.flow.n
        return rows.split(max(1, VALUES_AT_ONCE // max(1, width)), -2)
