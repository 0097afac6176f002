"""The columns of a screen, as a generalised linear model of a row's factors and its covariates.

    signal = loadings · (factors, covariates, 1) + direct effects + log size

If sizes are the rows' own totals, a column's share of the total is all that is measured. A further hidden value, the
depth, then adds to every column's signal.

A row has d measurements, then its c covariates, then its log size. Hidden values are the factors and then the depth.
In a linear fit the first n factors are the code, and the others are a standard normal background.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from .column_laws import ColumnLaw, Derivatives
from .surface import Evidence

DIRECT_SCALE = 2.0  # of the normal prior on a direct effect, if there is one
DEPTH_PRECISION = 0.01  # of the depth's prior, which is all but flat
# Of Newton's method in a column's log-mean. Over a longer one, the likelihood is far from quadratic.
LONGEST_STEP = 2.0
NEWTON_STEPS, SETTLED = 12, 1e-3  # a budget, and the move of a log-mean under which a row is done


def products(vectors: Tensor, covariances: Tensor | None = None) -> Tensor:
    """The upper triangle of v vᵀ for (..., p) vectors, plus the (..., h, h) covariances of their first entries."""
    whole = vectors[..., None] * vectors[..., None, :]
    if covariances is not None:
        whole[..., : covariances.shape[-1], : covariances.shape[-1]] += covariances
    return whole[..., *torch.triu_indices(*whole.shape[-2:], device=whole.device)]


def symmetric(triangles: Tensor, size: int) -> Tensor:
    """The (..., size, size) matrices that have these upper triangles."""
    i, j = torch.triu_indices(size, size, device=triangles.device)
    places = i.new_zeros(size, size)
    places[i, j] = places[j, i] = torch.arange(len(i), device=i.device)
    return triangles[..., places]


@dataclass(frozen=True)
class Step:
    """One of Newton's steps on the hidden values of some rows.

    Attributes:
        derivatives: (rows, d), where it set out.
        information: (rows, h, h), what the measurements hold of the hidden values there.
        mode: (rows, h), where it ends.
        covariance: (rows, h, h), of the posterior.
        moves: (rows, d), what it adds to the signal.
    """

    derivatives: Derivatives
    information: Tensor
    mode: Tensor
    covariance: Tensor
    moves: Tensor


@dataclass(frozen=True)
class Factors:
    """``loadings`` is (d, h + c + 1). If ``relative``, the last of the h hidden values is the depth."""

    law: ColumnLaw
    loadings: Tensor
    dispersion: Tensor
    n: int
    backgrounds: int
    relative: bool

    @property
    def free(self) -> int:
        """The hidden values whose loadings are fitted."""
        return self.n + self.backgrounds

    @property
    def hidden(self) -> int:
        return self.free + self.relative

    @cached_property
    def _products(self) -> Tensor:
        return products(self.loadings[:, : self.hidden])

    def precision(self, covariance: Tensor) -> Tensor:
        """Of the hidden values' prior, given the (..., n, n) covariance of the code's."""
        others = pad(covariance.new_ones(self.backgrounds), (0, self.relative), value=DEPTH_PRECISION)
        return pad(covariance.inverse(), (0, len(others)) * 2) + pad(others, (self.n, 0)).diag()

    def features(self, hidden: Tensor, known: Tensor) -> Tensor:
        """What the loadings multiply. ``known`` holds the covariates and the log size."""
        return torch.cat([hidden, known[..., :-1], torch.ones_like(known[..., -1:])], -1)

    def signal(self, hidden: Tensor, known: Tensor, direct: Tensor | float) -> Tensor:
        return (self.features(hidden, known) @ self.loadings.T + known[..., -1:]).add_(direct)

    def step(
        self, x: Tensor, known: Tensor, direct: Tensor | float, start: Tensor, mean: Tensor, precision: Tensor
    ) -> Step:
        """From ``start``, under a normal prior with this mean and precision."""
        found = self.law.derivatives(x, self.signal(start, known, direct), self.dispersion)
        loadings = self.loadings[:, : self.hidden]
        information = symmetric(found.curvature @ self._products, self.hidden)
        covariance = torch.linalg.inv_ex((information + precision).double())[0].to(x)
        slope = found.score @ loadings - (precision @ (start - mean)[..., None])[..., 0]
        change = (covariance @ slope[..., None])[..., 0]
        moves = change @ loadings.T
        share = (LONGEST_STEP / moves.abs().amax(1, keepdim=True)).clamp(max=1)
        return Step(found, information, start + share * change, covariance, moves.mul_(share))

    def evidence(self, mode: Tensor, covariance: Tensor, mean: Tensor, precision: Tensor) -> Evidence:
        """Of the factors: a normal posterior, over the normal prior that it was found under."""
        whole = covariance[:, : self.free, : self.free].double().inverse()
        prior = precision[: self.free, : self.free].double()
        slope = (whole @ mode[:, : self.free, None].double())[..., 0] - prior @ mean[: self.free].double()
        return Evidence(slope, whole - prior)

    def posterior(self, x: Tensor, known: Tensor, direct: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """Its (rows, h) mode and (rows, h, h) covariance under a centred prior. Each row stops on its own."""
        mean = precision.new_zeros(self.hidden)
        mode, covariance = mean.repeat(len(x), 1), precision.repeat(len(x), 1, 1)
        live = torch.arange(len(x), device=x.device)
        for _ in range(NEWTON_STEPS if self.hidden else 0):
            step = self.step(x[live], known[live], direct, mode[live], mean, precision)
            mode[live], covariance[live] = step.mode, step.covariance
            if not len(live := live[step.moves.abs().amax(1) > SETTLED]):
                break
        return mode, covariance
