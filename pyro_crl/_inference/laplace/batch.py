"""The log-density of some rows under the saturated model, and each row's scores."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.drift import noise_density
from ..._model.flow import Flow, through
from ..._model.mixing import OUTLIER_MEAN, OUTLIER_SCALE, with_outliers
from ..._model.residual import Residual
from ..._model.terms import Terms
from .parameters import Parameters

FOLD = (
    30.0  # nats that a row loses where the map to its noise terms may not be invertible, even as an outlier
)


@dataclass(frozen=True)
class Unmixed:
    """The flow's output and log-determinant, for one environment's (rows, n) codes less an offset."""

    offset: Tensor
    codes: Tensor
    y: Tensor
    log_det: Tensor


class Batch:
    """Some rows of one environment. ``shares`` are their chances of being no outlier."""

    def __init__(
        self,
        at: Parameters,
        frequencies: Tensor,
        terms: Terms,
        targeted: Tensor,
        maps: Tensor,
        unmixed: Unmixed,
        rows: slice,
    ) -> None:
        y = unmixed.y[rows]
        self.unmixed, self.rows, self.outliers, self.maps = unmixed, rows, at.outliers.to(y), maps.to(y)
        self.layer = Residual(at.residual.to(y), frequencies.to(y), y)
        self.terms, self.targeted = terms, targeted
        self.tails, self.curves = at.tails.to(y), at.curves.to(y)
        moving = at.curves.any(1) | self.terms.lasting  # candidates at 0 change nothing
        self.acting = self.terms[moving], self.curves[moving]

        *_, density, cross = self._mechanisms(self.layer.latents, self.tails)
        sign, feedback = torch.linalg.slogdet(self.maps[0, :, :-1] + cross)
        folded = self.layer.folds() | (sign != sign.mean().sign())
        log_det = torch.where(folded, -FOLD, self.layer.log_det() + feedback)
        density = density + log_det + unmixed.log_det[rows] + torch.linalg.slogdet(self.maps[1, :, :-1])[1]
        ordinary, outlying = with_outliers(density, unmixed.codes[rows], self.outliers)
        self.shares = (ordinary - outlying).sigmoid()
        self.log_likelihood = (ordinary.logaddexp(outlying) - FOLD * folded).double().sum()

    def _mechanisms(self, latents: Tensor, tails: Tensor) -> tuple[Tensor, ...]:
        """The residuals, the noise terms, those drifted, their log-density in the residuals, and the terms' slopes."""
        inner, outer = self.maps
        noise = residual = latents @ inner[:, :-1].T + inner[:, -1]
        (terms, curves), log_slope, cross = self.acting, 0 * residual, torch.zeros_like(inner[:, :-1])
        if len(terms):
            noise, log_slope, cross = terms.to_noise(residual, latents, curves, self.targeted)
        drifted = noise @ outer[:, :-1].T + outer[:, -1]
        return residual, noise, drifted, noise_density(drifted, tails) + log_slope.sum(-1), cross

    def in_mechanisms(self) -> tuple[Tensor, ...]:
        """Each row's scores in the two maps, the latents, the tails and the terms' coefficients."""
        latents, shares = self.layer.latents, self.shares[:, None, None]
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in (latents, self.tails.expand_as(latents))]
            residual, noise, drifted, density, cross = self._mechanisms(*inputs)
            back = torch.linalg.inv_ex(self.maps[0, :, :-1] + cross.detach())[0].mT.nan_to_num(0, 0, 0)
            total = self.shares @ (density + (back * cross).sum((-2, -1)))
            in_residual, in_drifted, *rest = torch.autograd.grad(total, [residual, drifted, *inputs])
        curves = self.curves.expand(len(latents), -1, -1)
        if len(self.terms):
            gradients = [in_drifted @ self.maps[1, :, :-1], shares[:, 0].expand_as(latents), shares * back]
            curves = self.terms.scores(residual.detach(), latents, self.curves, self.targeted, gradients)
        in_maps = [
            gradient[..., None] * pad(x.detach(), (0, 1), value=1.0)[:, None] + shares * pad(volume, (0, 1))
            for gradient, x, volume in (
                (in_residual, latents, back),
                (in_drifted, noise, self.maps[1, :, :-1].inverse().T),
            )
        ]
        return torch.stack(in_maps, 1), *rest, curves

    def scores(self, stride: int, flow: Flow | None) -> tuple[Tensor, Tensor]:
        """In the maps, the offset, Θ, the tails, the outliers and the terms: their sum, and one row's in ``stride``."""
        in_maps, in_latents, tails, curves = self.in_mechanisms()
        shares, some = self.shares[:, None], slice(None, None, stride)
        summed, residual, in_y = self.layer.scores(in_latents, self.shares, some)
        offset = torch.zeros_like(in_y) if flow is None else self._in_offset(flow, in_y)
        outliers = OUTLIER_SCALE * (1 - shares - (OUTLIER_MEAN + OUTLIER_SCALE * self.outliers).sigmoid())
        first = torch.cat([in_maps.flatten(1), offset], 1)
        last = torch.cat([tails, outliers, curves.flatten(1)], 1)
        return (
            torch.cat([first.sum(0), summed.flatten(), last.sum(0)]),
            torch.cat([first[some], residual.flatten(1), last[some]], 1),
        )

    @torch.enable_grad()
    def _in_offset(self, flow: Flow, in_y: Tensor) -> Tensor:
        codes = (self.unmixed.codes[self.rows] - self.unmixed.offset.to(in_y)).requires_grad_()
        return -torch.autograd.grad(through(flow, codes), codes, [in_y, self.shares])[0]
