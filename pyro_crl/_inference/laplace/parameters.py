"""The parameters of the saturated model, which has a weight for every ordered pair of latents.

Scaling or shifting a latent changes nothing that can be observed. Here each usual residual has mean 0 and variance 1,
so u = (I − W) z, and a target's row is replaced by u = exp(a) z − b. Further terms take u to the noise terms.
"""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Parameters:
    """A value of each parameter, or of its prior scale, in float64. The first six are shared by the environments."""

    residual: Tensor  # (n, n + 1 + K): Θ, with the cosines' weights as in :meth:`Saturated.weights`
    tails: Tensor  # (n,)
    outliers: Tensor  # (1,): their log-odds, in units of the prior
    noise: Tensor  # (n, k): a root of the covariance of the codes' error, with k = 0 if they have none
    weights: Tensor  # (n, n): W, with a row for each effect
    curves: Tensor  # (G, B): the coefficients of the further terms
    interventions: Tensor  # (E, n, 2): a and b
    drift: Tensor  # (E, n, n + 1)
    offsets: Tensor  # (E, n)
    escapes: Tensor  # (E, 1): their log-odds, in units of the prior; (E, 0) if no row escapes

    def flat(self) -> tuple[Tensor, Tensor]:
        """The shared parameters, with the mechanisms' coefficients last; and a row of each environment's own."""
        shared = self.residual, self.tails, self.outliers, self.noise, self.weights, self.curves
        own = (
            self.interventions.flatten(-2),
            self.drift[:, *_drift_entries(self.drift)],
            self.offsets,
            self.escapes,
        )
        return torch.cat([each.flatten() for each in shared]), torch.cat(own, -1)

    def like(self, shared: Tensor, own: Tensor) -> Self:
        """The inverse of :meth:`flat`. Any leading dimensions are kept."""
        n, (i, j) = len(self.weights), _drift_entries(self.drift)
        models = self.residual, self.tails, self.outliers, self.noise, self.weights, self.curves
        parts = zip(shared.split([each.numel() for each in models], -1), models, strict=True)
        interventions, entries, *rest = own.split([2 * n, len(i), n, self.escapes.shape[1]], -1)
        drift = own.new_zeros(*own.shape[:-1], n, n + 1)
        drift[..., i, j] = entries
        values = [part.reshape(part.shape[:-1] + model.shape) for part, model in parts]
        return type(self)(*values + [interventions.unflatten(-1, (n, 2)), drift, *rest])

    def towards(self, other: Self, share: float) -> Self:
        return type(self)(*(getattr(self, f.name).lerp(getattr(other, f.name), share) for f in fields(self)))

    @property
    def error_variances(self) -> Tensor:
        """(n,): what the codes' error adds to each usual residual's variance of 1."""
        linear = self.residual[:, : len(self.weights)]
        return ((linear - self.weights @ linear) @ self.noise).square().sum(1)

    @property
    def error_shares(self) -> Tensor:
        """(n,): the share of each usual residual's variance that is the codes' error."""
        errors = self.error_variances
        return errors / (1 + errors)

    def noise_maps(self, targets: Tensor, uneven: bool = False) -> Tensor:
        """(E, laws, ·, n, n + 1) affine maps, of each environment's own law, and of the usual one if rows may escape.

        The first is from latents to residuals, and the second from noise terms to independent ones. A code's error
        adds its covariance to that of the noise terms, so these are whitened before they drift. If the errors are
        ``uneven``, a third is the linear part of all that follows the flow.
        """
        eye, drift = torch.eye(len(self.weights)).to(self.weights), self.drift[:, None]
        targeted = torch.stack([targets, *[targets & False] * self.escapes.shape[1]], 1)[..., None]
        log_slope, mean = self.interventions[:, None].split(1, -1)
        linear = torch.where(targeted, log_slope.exp() * eye, eye - self.weights)
        whole = linear @ self.residual[:, : len(eye)]
        errors = whole @ self.noise
        root = torch.linalg.cholesky_ex(eye + errors @ errors.mT)[0]
        white = torch.linalg.solve_triangular(root, eye + drift[..., :-1], upper=False, left=False)
        maps = [
            torch.cat([linear, -mean * targeted], -1),
            torch.cat([white, drift[..., -1:].expand_as(targeted)], -1),
        ]
        return torch.stack([*maps, pad(white @ whole, (0, 1))] if uneven else maps, 2)


def _drift_entries(drift: Tensor) -> tuple[Tensor, Tensor]:
    """The lower triangle, and then the shift."""
    n = drift.shape[-2]
    i, j = torch.tril_indices(n, n, device=drift.device)
    return torch.cat([i, i[-1] - j[-n:]]), pad(j, (0, n), value=n)
