"""The saturated model's prior, as independent normals."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.drift import (
    DRIFT_FREEDOM,
    DRIFT_SCALES,
    FACTOR_FREEDOM,
    TAILS_SCALE,
    entry_scales,
    free_entries,
)
from ..._model.linear import OFFSET_SCALE
from ..._model.mixing import OFFSET_SCALES
from .parameters import Parameters

BROAD = OFFSET_SCALE  # the prior scale of the interventions and of the mixing's affine part, which the rows pin down
# The prior scale of each axis of the codes' error, as a share of what the instruments make it.
ERROR_SCALE = 0.3


@dataclass(frozen=True)
class Prior:
    """Given its scales.

    Attributes:
        mean: 0 but for the residual layer's affine part, and under noise the codes' error and the tails.
        edges: (n, n), the scale of each weight, with a row for each effect; 0 if it is left out.
        curves: (G,), that of each further term's coefficients.
        cosines: (n, K), that of the residual layer's other weights.
        movable: as in :class:`Mixing`.
        factors: each latent's drift, relative to ``drift``.
        excess: each entry's drift, relative to its latents'. It stands for the heavy tails of their prior.
        unevenness: the spread of the logarithm of the codes' error variance, where the model leaves that out.
    """

    mean: Parameters
    targets: Tensor
    edges: Tensor
    curves: Tensor
    cosines: Tensor
    movable: Tensor
    factors: Tensor
    excess: Tensor
    drift: float = 0.0
    offsets: float = 0.0
    unevenness: float = 0.0

    @property
    def drift_scales(self) -> Tensor:
        return entry_scales(self.drift * self.factors) * self.excess * free_entries(self.targets)

    @cached_property
    def scales(self) -> tuple[Tensor, Tensor]:
        n, mean = len(self.edges), self.mean
        return Parameters(
            pad(self.cosines, (n + 1, 0), value=BROAD),
            torch.full_like(mean.tails, 0 if mean.noise.numel() else TAILS_SCALE),
            torch.ones_like(mean.outliers),
            ERROR_SCALE * mean.noise.norm(dim=0).expand_as(mean.noise),
            self.edges,
            self.curves[:, None].expand_as(mean.curves),
            BROAD * self.targets[..., None].expand_as(mean.interventions).to(self.edges),
            self.drift_scales,
            self.offsets * self.movable[:, None].expand_as(mean.offsets).to(self.edges),
            self.targets.any(1, keepdim=True).expand_as(mean.escapes).to(self.edges),
        ).flat()

    @property
    def coefficients(self) -> int:
        """How many of the shared parameters are the mechanisms' own."""
        return self.edges.numel() + self.mean.curves.numel()

    @property
    def log_prob_of_scales(self) -> float:
        shares = log_prob_of_factors(self.factors, FACTOR_FREEDOM) + log_prob_of_factors(
            self.excess, DRIFT_FREEDOM
        )
        return math.log(DRIFT_SCALES[self.drift] * OFFSET_SCALES[self.offsets]) + shares

    def deviation(self, point: Parameters) -> tuple[Tensor, ...]:
        return tuple(x - mean for x, mean in zip(point.flat(), self.mean.flat(), strict=True))

    def point(self, shared: Tensor, own: Tensor) -> Parameters:
        return self.mean.like(shared + self.mean.flat()[0], own)

    def allowing(self, point: Parameters) -> Parameters:
        """Without whatever has a scale of 0."""
        return self.point(*(x * (s > 0) for x, s in zip(self.deviation(point), self.scales, strict=True)))

    def log_prob(self, point: Parameters) -> float:
        pairs = zip(self.deviation(point), self.scales, strict=True)
        return -sum(float(torch.where(s > 0, x / s, 0).square().sum()) for x, s in pairs) / 2


def log_prob_of_factors(factors: Tensor, freedom: float) -> float:
    """Of the logarithms of factors whose inverse squares are χ² over their freedom, relative to factors of 1."""
    precisions = factors**-2
    return freedom * float((precisions.log() - precisions + 1).sum()) / 2
