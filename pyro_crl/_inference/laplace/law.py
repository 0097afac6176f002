"""The density of some rows' measured latents under one set of mechanisms, and each row's scores."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.drift import noise_density
from ..._model.terms import Terms


@dataclass(frozen=True)
class Law:
    """Of (rows, n) latents, under the ``maps`` of :meth:`Parameters.noise_maps`.

    Those whiten a row whose error is the mean one. ``errors`` has each row's (n, n) difference from that, if they
    differ, and the third map takes it to the drifted noise terms. These are then whitened once more. A count's error
    depends on its value, so no parameter but those of the latents' own law may act on the difference.
    """

    latents: Tensor
    maps: Tensor
    errors: Tensor | None
    tails: Tensor
    terms: Terms
    curves: Tensor
    targeted: Tensor

    @cached_property
    def _whitening(self) -> tuple[Tensor, Tensor]:
        """(rows, n, n), and whether a row's covariance is not positive definite."""
        assert self.errors is not None
        linear, eye = self.maps[2, :, :-1], torch.eye(len(self.targeted)).to(self.maps)
        root, failed = torch.linalg.cholesky_ex(eye + linear @ self.errors @ linear.T)
        root = torch.where(failed[:, None, None] > 0, eye, root)
        return torch.linalg.solve_triangular(root, eye, upper=False), failed > 0

    @cached_property
    def _acting(self) -> tuple[Terms, Tensor]:
        moving = self.curves.any(1) | self.terms.lasting  # candidates at 0 change nothing
        return self.terms[moving], self.curves[moving]

    def _mechanisms(self, latents: Tensor, tails: Tensor) -> tuple[Tensor, ...]:
        """The residuals, the noise terms, those drifted, those whitened, their log-density, and the terms' slopes."""
        inner, outer = self.maps[:2]
        noise = residual = latents @ inner[:, :-1].T + inner[:, -1]
        (terms, curves), log_slope, cross = self._acting, 0 * residual, torch.zeros_like(inner[:, :-1])
        if len(terms):
            noise, log_slope, cross = terms.to_noise(residual, latents, curves, self.targeted)
        drifted = noise @ outer[:, :-1].T + outer[:, -1]
        white = drifted if self.errors is None else (self._whitening[0] * drifted[:, None]).sum(-1)
        return residual, noise, drifted, white, noise_density(white, tails) + log_slope.sum(-1), cross

    def density(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its logarithm but for the feedback's log-determinant; that; and whether a row has no proper density."""
        *_, density, cross = self._mechanisms(self.latents, self.tails)
        sign, feedback = torch.linalg.slogdet(self.maps[0, :, :-1] + cross)
        improper = sign != sign.mean().sign()
        if self.errors is not None:
            density = density + self._whitening[0].diagonal(dim1=1, dim2=2).log().sum(1)
            improper = improper | self._whitening[1]
        return density + torch.linalg.slogdet(self.maps[1, :, :-1])[1], feedback, improper

    @torch.enable_grad()
    def in_noise(self) -> tuple[Tensor, ...]:
        """Each row's independent noise terms, and the slopes of its log-density in those and in the tails."""
        white = self._mechanisms(self.latents, self.tails)[3]
        inputs = [x.detach().requires_grad_() for x in (white, self.tails.expand_as(white))]
        return white.detach(), *torch.autograd.grad(noise_density(*inputs).sum(), inputs)

    def scores(self, shares: Tensor) -> tuple[Tensor, ...]:
        """Each row's in the maps, the latents, the tails and the terms' coefficients, times its share."""
        latents, weights = self.latents, shares[:, None, None]
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in (latents, self.tails.expand_as(latents))]
            residual, noise, drifted, white, density, cross = self._mechanisms(*inputs)
            back = torch.linalg.inv_ex(self.maps[0, :, :-1] + cross.detach())[0].mT.nan_to_num(0, 0, 0)
            total = shares @ (density + (back * cross).sum((-2, -1)))
            in_residual, in_drifted, in_white, *rest = torch.autograd.grad(
                total, [residual, drifted, white, *inputs]
            )
        curves = self.curves.expand(len(latents), -1, -1)
        if len(self.terms):
            gradients = [in_drifted @ self.maps[1, :, :-1], weights[:, 0].expand_as(latents), weights * back]
            curves = self.terms.scores(residual.detach(), latents, self.curves, self.targeted, gradients)
        in_maps = [
            gradient[..., None] * pad(x.detach(), (0, 1), value=1.0)[:, None] + weights * pad(volume, (0, 1))
            for gradient, x, volume in (
                (in_residual, latents, back),
                (in_drifted, noise, self.maps[1, :, :-1].inverse().T),
            )
        ]
        if self.errors is not None:  # through a Cholesky factor (Murray, 2016)
            whitening, eye = self._whitening[0], torch.eye(len(self.targeted)).to(latents)
            lower = (in_white[..., None] * white.detach()[:, None] + weights * eye).tril()
            in_covariance = -whitening.mT @ (lower + lower.tril(-1).mT) @ whitening
            in_maps.append(pad(in_covariance @ (self.maps[2, :, :-1] @ self.errors), (0, 1)))
        return torch.stack(in_maps, 1), *rest, curves
