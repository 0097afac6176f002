"""The log-likelihood of the saturated model, which has a weight for every ordered pair of latents, and its scores.

Scaling or shifting a latent changes nothing that can be observed. Here each usual noise term has mean 0 and variance
1, so ε = (I − W) z, and a target's row is replaced by ε = exp(a) z − b.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.drift import noise_density
from ..._model.flow import Flow
from ..._model.residual import Residual
from ..draws import Draws
from .gaussian import Expansion

VALUES_AT_ONCE = 1 << 21  # bounds the memory of the rows' scores
INFORMATION_ROWS = 24_000  # a budget: enough for ten times the most parameters. The gradient takes all rows
FOLD = 30.0  # nats that a row loses where the residual layer is not invertible


@dataclass(frozen=True)
class Parameters:
    """A value of each parameter, or of its prior scale, in float64. The first two are shared by the environments."""

    residual: Tensor  # (n, n + 1 + K): Θ
    weights: Tensor  # (n, n): W, with a row for each effect
    interventions: Tensor  # (E, n, 2): a and b
    drift: Tensor  # (E, n, n + 1)
    offsets: Tensor  # (E, n)

    def flat(self) -> tuple[Tensor, Tensor]:
        """The shared parameters, with the weights last; and a row of each environment's own."""
        shared = torch.cat([self.residual.flatten(), self.weights.flatten()])
        return shared, _own(self.interventions, self.drift, self.offsets)

    def like(self, shared: Tensor, own: Tensor) -> Self:
        """The inverse of :meth:`flat`. Any leading dimensions are kept."""
        n, (i, j) = len(self.weights), _drift_entries(self.drift)
        residual, weights = shared.tensor_split([self.residual.numel()], -1)
        interventions, entries, offsets = own.split([2 * n, len(i), n], -1)
        drift = own.new_zeros(*own.shape[:-1], n, n + 1)
        drift[..., i, j] = entries
        return type(self)(
            residual.unflatten(-1, (n, -1)), weights.unflatten(-1, (n, n)), interventions.unflatten(-1, (n, 2)), drift, offsets
        )

    def towards(self, other: Self, share: float) -> Self:
        return type(self)(*(getattr(self, f.name).lerp(getattr(other, f.name), share) for f in fields(self)))


def _drift_entries(drift: Tensor) -> tuple[Tensor, Tensor]:
    """The lower triangle, and then the shift."""
    n = drift.shape[-2]
    i, j = torch.tril_indices(n, n, device=drift.device)
    return torch.cat([i, i[-1] - j[-n:]]), pad(j, (0, n), value=n)


def _own(interventions: Tensor, drift: Tensor, offsets: Tensor) -> Tensor:
    i, j = _drift_entries(drift)
    return torch.cat([interventions.flatten(-2), drift[..., i, j], offsets], -1)


@dataclass(frozen=True)
class Saturated:
    """The rows, and all that is held fixed: one flow if there is any, the cosines' frequencies, and (E, n) targets."""

    draws: Draws
    flow: Flow | None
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
        among_shared, with_own = own.new_zeros(len(shared), len(shared)), own.new_zeros(*own.shape, gradient.shape[1])
        strides = (self.draws.sizes * len(own) / INFORMATION_ROWS).round().clamp(min=1).long().tolist()
        for batch in self._batches(at, True):
            scores, e = batch.scores(), batch.environment
            value, gradient[e] = value + batch.log_likelihood, gradient[e] + scores.sum(0)
            some = scores[:: strides[e]].double()
            with_own[e].addmm_(some[:, :size].T, some, alpha=len(scores) / len(some))
            among_shared.addmm_(some[:, size:].T, some[:, size:], alpha=len(scores) / len(some))
        return Expansion(
            value, gradient[:, size:].sum(0), gradient[:, :size], among_shared, with_own[..., size:], with_own[..., :size]
        )

    @torch.no_grad()
    def scatter(self, at: Parameters) -> Tensor:
        """(E, n + 1, n + 1): the expected sum of u uᵀ over the rows, where u is the latents followed by a 1."""
        total = at.drift.new_zeros(len(self.targets), *[len(at.weights) + 1] * 2)
        for batch in self._batches(at, False):
            u = pad(batch.layer.latents.double(), (0, 1), value=1.0).flatten(0, 1)
            total[batch.environment] += (u * (batch.shares * batch.weight).view(-1, 1)).T @ u
        return total

    def _batches(self, at: Parameters, differentiable: bool) -> Iterator["_Batch"]:
        size = max(64, VALUES_AT_ONCE // (at.residual.numel() * len(self.draws.codes)))
        for e, codes, log_weights in self.draws.batches(size):
            yield _Batch(self, at, e, codes, log_weights, differentiable)


class _Batch:
    """Some rows of one environment, as (S, rows, n) draws of their codes."""

    def __init__(
        self, model: Saturated, at: Parameters, e: int, codes: Tensor, log_weights: Tensor, differentiable: bool
    ) -> None:
        n = codes.shape[-1]
        self.environment, self.targeted = e, model.targets[e, :, None]
        with torch.set_grad_enabled(differentiable):
            self.codes = (codes - at.offsets[e].to(codes)).requires_grad_(differentiable)
            self.y, self.flow_log_det = through(model.flow, self.codes)
        self.layer = Residual(at.residual.to(codes), model.frequencies.to(codes), self.y.detach())

        eye, (log_slope, self.mean) = torch.eye(n).to(codes), at.interventions[e].to(codes).T
        self.map = torch.where(self.targeted, log_slope.exp().diag(), eye - at.weights.to(codes))
        self.stretch = eye + at.drift[e, :, :n].to(codes)
        self.noise = self.layer.latents @ self.map.T - self.mean * self.targeted[:, 0]
        self.drifted = self.noise @ self.stretch.T + at.drift[e, :, n].to(codes)
        density, self.weight = noise_density(self.drifted)

        sign, log_det = torch.linalg.slogdet(self.layer.jacobian)
        log_det = torch.where(sign == at.residual[:, :n].det().sign(), log_det, -FOLD)
        joint = log_weights + density + log_det + self.flow_log_det.detach()
        self.shares = joint.softmax(0)
        constant = torch.linalg.slogdet((self.stretch @ self.map).double())[1]
        self.log_likelihood = joint.logsumexp(0).double().sum() + codes.shape[1] * constant

    def scores(self) -> Tensor:
        """(rows, own + shared). A row's score is the weighted mean of its draws' scores, by Fisher's identity."""

        def mean_outer(a: Tensor, b: Tensor) -> Tensor:
            return torch.einsum("sri,srj->rij", self.shares[..., None] * a, pad(b, (0, 1), value=1.0))

        in_drifted = -self.weight[..., None] * self.drifted
        in_noise = in_drifted @ self.stretch
        drift = mean_outer(in_drifted, self.noise) + pad(self.stretch.inverse().T, (0, 1))
        in_map = mean_outer(in_noise, self.layer.latents) + pad(self.map.inverse().T, (0, 1))
        slope = in_map.diagonal(dim1=1, dim2=2) * self.map.diagonal()
        interventions = torch.stack([slope, -in_map[..., -1]], -1) * self.targeted
        weights = -in_map[..., :-1] * ~self.targeted

        residual, in_y = self.layer.scores(in_noise @ self.map, self.shares)
        with torch.enable_grad():
            total = (self.shares * ((self.y * in_y).sum(-1) + self.flow_log_det)).sum()
        offsets = -torch.autograd.grad(total, self.codes)[0].sum(0)
        return torch.cat([_own(interventions, drift, offsets), residual.flatten(1), weights.flatten(1)], 1)


def through(flow: Flow | None, codes: Tensor) -> tuple[Tensor, Tensor]:
    """A single flow's output for (..., n) codes, and its log-determinant."""
    if flow is None:
        return codes, torch.zeros_like(codes[..., 0])
    y, log_det = flow(codes.flatten(0, -2).T)
    return y[0].T.reshape(codes.shape), log_det[0].view(codes.shape[:-1])
