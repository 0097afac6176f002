"""The log-likelihood of the saturated model, which has a weight for every ordered pair of latents, and its scores.

Scaling or shifting a latent changes nothing that can be observed. Here each usual noise term has mean 0 and variance
1, so ε = (I − W) z, and a target's row is replaced by ε = exp(a) z − b. The drift of the noise terms and of the
instruments is small, and is only ever expanded around 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.drift import noise_density
from ..._model.flow import Flow
from ..._model.mixing import OUTLIER_MEAN, OUTLIER_SCALE, with_outliers
from ..._model.residual import Residual
from ..proposals import Draws
from .gaussian import Expansion

VALUES_AT_ONCE = 1 << 21  # bounds the memory of the rows' scores
INFORMATION_ROWS = 24_000  # a budget: enough for ten times the most parameters. The gradient takes all rows
LEAST_RELIABILITY = 0.02  # a numerical floor
FOLD = 30.0  # nats that a row loses where the residual layer is not invertible


@dataclass(frozen=True)
class Parameters:
    """A value of each parameter, or of its prior scale, in float64. The first four are shared by the environments."""

    residual: Tensor  # (n, n + 1 + K): Θ
    tails: Tensor  # (n,)
    outliers: Tensor  # (1,): their log-odds, in units of the prior
    weights: Tensor  # (n, n): W, with a row for each effect
    interventions: Tensor  # (E, n, 2): a and b
    drift: Tensor  # (E, n, n + 1)
    offsets: Tensor  # (E, n)
    instruments: Tensor  # (E, k), as in :class:`Draws`

    def flat(self) -> tuple[Tensor, Tensor]:
        """The shared parameters, with the weights last; and a row of each environment's own."""
        shared = torch.cat([self.residual.flatten(), self.tails, self.outliers, self.weights.flatten()])
        return shared, _own(self.interventions, self.drift, self.offsets, self.instruments)

    def like(self, shared: Tensor, own: Tensor) -> Self:
        """The inverse of :meth:`flat`. Any leading dimensions are kept."""
        n, (i, j) = len(self.weights), _drift_entries(self.drift)
        residual, tails, outliers, weights = shared.split([self.residual.numel(), n, 1, n * n], -1)
        interventions, entries, offsets, instruments = own.split(
            [2 * n, len(i), n, self.instruments.shape[1]], -1
        )
        drift = own.new_zeros(*own.shape[:-1], n, n + 1)
        drift[..., i, j] = entries
        return type(self)(
            residual.unflatten(-1, (n, -1)),
            tails,
            outliers,
            weights.unflatten(-1, (n, n)),
            interventions.unflatten(-1, (n, 2)),
            drift,
            offsets,
            instruments,
        )

    def towards(self, other: Self, share: float) -> Self:
        return type(self)(*(getattr(self, f.name).lerp(getattr(other, f.name), share) for f in fields(self)))


def _drift_entries(drift: Tensor) -> tuple[Tensor, Tensor]:
    """The lower triangle, and then the shift."""
    n = drift.shape[-2]
    i, j = torch.tril_indices(n, n, device=drift.device)
    return torch.cat([i, i[-1] - j[-n:]]), pad(j, (0, n), value=n)


def _own(interventions: Tensor, drift: Tensor, offsets: Tensor, instruments: Tensor) -> Tensor:
    i, j = _drift_entries(drift)
    return torch.cat([interventions.flatten(-2), drift[..., i, j], offsets, instruments], -1)


@dataclass(frozen=True)
class Saturated:
    """The rows, and all that is held fixed: one flow, the cosines' frequencies, and (E, n) targets."""

    draws: Draws
    flow: Flow
    frequencies: Tensor
    targets: Tensor

    @torch.no_grad()
    def log_likelihood(self, at: Parameters) -> float:
        return float(sum(batch.log_likelihood for batch in self._batches(at, False)))

    @torch.no_grad()
    def expand(self, at: Parameters) -> Expansion:
        """To second order. The information is the sum of the rows' outer products of scores."""
        shared, own = at.flat()
        size, value = own.shape[1], own.new_zeros(())
        gradient = own.new_zeros(len(own), size + len(shared))
        among_shared, with_own = (
            own.new_zeros(len(shared), len(shared)),
            own.new_zeros(*own.shape, gradient.shape[1]),
        )
        strides = (self.draws.sizes * len(own) / INFORMATION_ROWS).ceil().long().tolist()
        resolution = self.reliability(at).inverse()
        for batch in self._batches(at, True):
            scores, e = batch.scores(resolution), batch.environment
            value, gradient[e] = value + batch.log_likelihood, gradient[e] + scores.sum(0)
            some = scores[:: strides[e]].double()
            with_own[e].addmm_(some[:, :size].T, some, alpha=len(scores) / len(some))
            among_shared.addmm_(some[:, size:].T, some[:, size:], alpha=len(scores) / len(some))
        # Tails and outliers act through an exponential, whose curvature the outer products miss where it is near 0.
        in_shared, exponents = gradient[:, size:].sum(0), slice(at.residual.numel(), -at.weights.numel())
        among_shared.diagonal()[exponents] += 3 * in_shared[exponents].abs()
        return Expansion(
            value, in_shared, gradient[:, :size], among_shared, with_own[..., size:], with_own[..., :size]
        )

    @torch.no_grad()
    def scatter(self, at: Parameters) -> Tensor:
        """(E, n + 1, n + 1): the expected sum of u uᵀ over the rows, where u is the latents followed by a 1."""
        total = at.drift.new_zeros(len(self.targets), *[len(at.weights) + 1] * 2)
        for batch in self._batches(at, False):
            u = pad(batch.layer.latents.double(), (0, 1), value=1.0).flatten(0, 1)
            total[batch.environment] += (u * batch.shares.view(-1, 1)).T @ u
        return total

    @torch.no_grad()
    def outliers(self, at: Parameters) -> Tensor:
        """(N,): whether each row is more likely an outlier than not."""
        return torch.cat([batch.shares.sum(0) < 0.5 for batch in self._batches(at, False)])

    def reliability(self, at: Parameters) -> Tensor:
        """(n, n): the share of the noise terms' covariance that a row reveals, which is I without noise.

        An error in a row's posterior moments counts as a drift of its inverse times as much. So the drift is measured
        in those units, or a direction that is barely measured would turn small errors into edges.
        """
        eye = torch.eye(len(at.weights)).to(self.draws.codes)
        if self.draws.exact:
            return eye
        doubt = torch.zeros_like(eye)
        for e, rows in self.draws.batches(INFORMATION_ROWS):
            noise = _Batch(self, at, e, slice(rows.start, rows.stop, 16), False).noise
            centred = (noise - noise.mean(0)) / len(noise) ** 0.5
            doubt += (
                torch.einsum("sri,srj->ij", centred, centred) * (rows.stop - rows.start) / centred.shape[1]
            )
        shares, axes = torch.linalg.eigh(eye - doubt / len(self.draws.environment))
        return axes * shares.clamp(min=LEAST_RELIABILITY) @ axes.T

    def _batches(self, at: Parameters, differentiable: bool) -> Iterator["_Batch"]:
        size = max(64, VALUES_AT_ONCE // (at.residual.numel() * len(self.draws.codes)))
        for e, rows in self.draws.batches(size):
            yield _Batch(self, at, e, rows, differentiable)


class _Batch:
    """Some rows of one environment, as (S, rows, n) draws of their codes."""

    def __init__(self, model: Saturated, at: Parameters, e: int, rows: slice, differentiable: bool) -> None:
        codes, n = model.draws.codes[:, rows], len(at.weights)
        self.instruments = model.draws.scores[rows]
        self.environment, self.targeted = e, model.targets[e, :, None]
        with torch.set_grad_enabled(differentiable):
            self.codes = (codes - at.offsets[e].to(codes)).requires_grad_(differentiable)
            self.y, self.flow_log_det = through(model.flow, self.codes)
        self.layer = Residual(at.residual.to(codes), model.frequencies.to(codes), self.y.detach())

        eye, (log_slope, self.mean) = torch.eye(n).to(codes), at.interventions[e].to(codes).T
        self.map = torch.where(self.targeted, log_slope.exp().diag(), eye - at.weights.to(codes))
        self.noise = (self.layer.latents @ self.map.T - self.mean * self.targeted[:, 0]).requires_grad_(
            differentiable
        )
        self.tails = at.tails.to(codes).expand(codes.shape[1:]).requires_grad_(differentiable)
        with torch.set_grad_enabled(differentiable):
            self.density = noise_density(self.noise, self.tails if differentiable else self.tails[0])

        sign, log_det = torch.linalg.slogdet(self.layer.jacobian)
        log_det = torch.where(sign == at.residual[:, :n].det().sign(), log_det, -FOLD)
        log_det = log_det + self.flow_log_det + torch.linalg.slogdet(self.map)[1]
        self.outliers = at.outliers.to(codes)
        ordinary, outlying = with_outliers(self.density + log_det, codes, self.outliers)
        self.shares = (ordinary - outlying).sigmoid() / len(codes)
        self.log_likelihood = ordinary.logaddexp(outlying).mean(0).double().sum()

    def scores(self, resolution: Tensor) -> Tensor:
        """(rows, own + shared). A row's score is the mean of its draws' scores, by Fisher's identity."""

        def in_affine(matrix: Tensor, inputs: Tensor, gradient: Tensor) -> Tensor:
            outer = torch.einsum("sri,srj->rij", gradient, pad(inputs, (0, 1), value=1.0))
            return outer + ordinary[..., None] * pad(matrix.inverse().T, (0, 1))

        in_noise, tails = torch.autograd.grad(self.density, [self.noise, self.tails], self.shares)
        ordinary = self.shares.sum(0)[:, None]
        outliers = OUTLIER_SCALE * (1 - ordinary - (OUTLIER_MEAN + OUTLIER_SCALE * self.outliers).sigmoid())
        drift = resolution @ in_affine(torch.eye(len(self.map)).to(self.map), self.noise, in_noise)
        drift[..., :-1] = drift[..., :-1] @ resolution
        in_map = in_affine(self.map, self.layer.latents, in_noise)
        slope = in_map.diagonal(dim1=1, dim2=2) * self.map.diagonal()
        interventions = torch.stack([slope, -in_map[..., -1]], -1) * self.targeted
        weights = -in_map[..., :-1] * ~self.targeted

        residual, in_y = self.layer.scores(in_noise @ self.map, self.shares)
        with torch.enable_grad():
            total = ((self.y * in_y).sum(-1) + self.shares * self.flow_log_det).sum()
        offsets = -torch.autograd.grad(total, self.codes)[0].sum(0)
        return torch.cat(
            [
                _own(interventions, drift, offsets, self.instruments),
                residual.flatten(1),
                tails,
                outliers,
                weights.flatten(1),
            ],
            1,
        )


def through(flow: Flow, codes: Tensor) -> tuple[Tensor, Tensor]:
    """A single flow's output for (..., n) codes, and its log-determinant."""
    y, log_det = flow(codes.flatten(0, -2).T)
    return y[0].T.reshape(codes.shape), log_det[0].view(codes.shape[:-1])
