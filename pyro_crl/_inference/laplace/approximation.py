"""The Laplace approximation of the saturated model, for each value of the scales of drift and offsets."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.drift import DRIFT_SCALES, FACTOR_FREEDOM, TAILS_SCALE, entry_scales, free_entries
from ..._model.linear import OFFSET_SCALE
from ..._model.mixing import OFFSET_SCALES
from ..._model.residual import amplitude_scales
from .gaussian import Block, Expansion, Marginal, Quadratic
from .saturated import Parameters, Saturated

BROAD = OFFSET_SCALE  # the prior scale of the interventions and of the mixing's affine part, which the rows pin down
SCALES = list(itertools.product(DRIFT_SCALES, OFFSET_SCALES))
# Budgets and tolerances of the search for the mode. The approximation itself makes up for what is left.
STEPS, HALVINGS = 6, 5
TOLERANCE = 2.0  # nats
FACTOR_STEPS, FACTOR_DRAWS = 3, 100


@dataclass(frozen=True)
class Prior:
    """The model's prior as independent normals, given its scales.

    Attributes:
        mean: 0 but for the residual layer's affine part.
        edges: (n, n), the scale of each weight, with a row for each effect; 0 if it is left out.
        spreads, movable: as in :class:`Mixing`.
        factors: each latent's drift, relative to ``drift``.
    """

    mean: Parameters
    targets: Tensor
    edges: Tensor
    spreads: Tensor
    movable: Tensor
    factors: Tensor
    drift: float = 0.0
    offsets: float = 0.0

    @cached_property
    def scales(self) -> tuple[Tensor, Tensor]:
        n, mean = len(self.edges), self.mean
        return Parameters(
            pad(amplitude_scales(self.spreads, mean.residual.shape[1] - n - 1), (n + 1, 0), value=BROAD),
            torch.full_like(mean.tails, TAILS_SCALE),
            torch.ones_like(mean.outliers),
            self.edges,
            BROAD * self.targets[..., None].expand_as(mean.interventions).to(self.spreads),
            entry_scales(self.drift * self.factors) * free_entries(self.targets),
            self.offsets * self.movable[:, None].expand_as(mean.offsets).to(self.spreads),
            torch.ones_like(mean.instruments),
        ).flat()

    @property
    def log_prob_of_scales(self) -> float:
        return math.log(DRIFT_SCALES[self.drift] * OFFSET_SCALES[self.offsets])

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


@dataclass(frozen=True)
class Laplace:
    """The log-likelihood to second order at ``point``, as a function of the deviation from the prior's mean."""

    model: Saturated
    prior: Prior
    point: Parameters
    value: float
    expansion: Expansion

    @classmethod
    def at(cls, model: Saturated, prior: Prior, point: Parameters) -> Self:
        point = prior.allowing(point)
        local = model.expand(point)
        return cls(
            model, prior, point, float(local.value), local.moved(*(-x for x in prior.deviation(point)))
        )

    def marginal(self, prior: Prior) -> Marginal:
        shared, own = prior.scales
        return self.expansion.marginal(shared[: -prior.edges.numel()], own)

    def mean(self, prior: Prior) -> Parameters:
        return Parameters(*(values[0] for values in vars(self._complete(prior, 0)).values()))

    def _complete(self, prior: Prior, draws: int) -> Parameters:
        """Draws of all parameters under the saturated model, or else their mean as one draw."""
        marginal = self.marginal(prior)
        weights = _weights(marginal.likelihood, prior).given(
            prior.spreads.new_zeros(draws or 1, 0), draws > 0
        )
        return prior.point(*marginal.complete(weights, draws > 0))

    def climbed(self, steps: int = STEPS) -> Self:
        """Gauss-Newton steps towards the mode. The prior must have no drift."""
        fit, prior = self, self.prior
        for _ in range(steps):
            goal, height = fit.mean(prior), fit.value + prior.log_prob(fit.point)
            best, most = fit.point, 0.0
            # A step that overshoots can gain little, though a shorter one would gain much.
            for share in (0.5**k for k in range(HALVINGS)):
                trial = fit.point.towards(goal, share)
                gain = self.model.log_likelihood(trial) + prior.log_prob(trial) - height
                if gain > most:
                    best, most = trial, gain
                elif most:
                    break
            fit = self.at(self.model, prior, best) if most else fit
            if most < TOLERANCE:
                break
        return fit

    def factors(self, prior: Prior) -> Tensor:
        """Share a drift out among the latents, by MacKay's fixed-point update of each one's variance."""
        for _ in range(FACTOR_STEPS):
            scales = prior.drift * prior.factors
            entries, drift = (
                entry_scales(scales) * free_entries(prior.targets),
                self._complete(prior, FACTOR_DRAWS).drift,
            )
            standard = torch.where(entries > 0, drift / entries, 0)
            variance = standard.var(0)
            signal = (standard.mean(0).square() - variance / FACTOR_DRAWS).sum(0).clamp(min=0)
            determined = ((1 - variance) * (entries > 0)).sum(0).clamp(min=0)
            signal, determined = (_by_latent(x, scales) for x in (signal, determined))
            squares = (prior.factors.square() * signal + FACTOR_FREEDOM) / (determined + FACTOR_FREEDOM)
            prior = replace(prior, factors=squares.sqrt())
        return prior.factors


@dataclass(frozen=True)
class Approximation:
    """The likelihood of the n² weights under each choice of scales, times that choice's prior probability."""

    laplace: Laplace
    priors: list[Prior]
    likelihoods: Quadratic

    @classmethod
    def of(cls, laplace: Laplace) -> Self:
        even = cls._over_scales(laplace, torch.ones_like(laplace.prior.factors))
        if even.best.drift == min(DRIFT_SCALES):
            return even
        return cls._over_scales(laplace, laplace.factors(even.best))

    @classmethod
    def _over_scales(cls, laplace: Laplace, factors: Tensor) -> Self:
        priors = [
            replace(laplace.prior, factors=factors, drift=drift, offsets=offsets) for drift, offsets in SCALES
        ]
        stack = Quadratic.stack([laplace.marginal(prior).likelihood for prior in priors])
        log_probs = stack.constant.new_tensor([prior.log_prob_of_scales for prior in priors])
        return cls(laplace, priors, replace(stack, constant=stack.constant + log_probs))

    @cached_property
    def evidence(self) -> Tensor:
        """Of the saturated model, under each of ``priors``."""
        return self.likelihoods.constant + _weights(self.likelihoods, self.laplace.prior).log_integral

    @property
    def best(self) -> Prior:
        return self.priors[int(self.evidence.argmax())]

    @property
    def exact(self) -> bool:
        return self.laplace.model.draws.exact

    @property
    def fitted_offsets(self) -> float:
        """The scale under which offsets are estimated. Those of drawn codes are only integrated out."""
        return self.best.offsets * self.exact


def _weights(likelihood: Quadratic, prior: Prior) -> Block:
    return Block.of(likelihood.slope, likelihood.precision, prior.scales[0][-prior.edges.numel() :])


def _by_latent(values: Tensor, scales: Tensor) -> Tensor:
    """Sum (n, n + 1) values of the drift's entries, each pair's in proportion to its two latents' variances."""
    variances, pairs = scales.square(), values[:, :-1].tril(-1)
    shared = (pairs + pairs.T) * variances[:, None] / (variances[:, None] + variances)
    return shared.sum(1) + values.diagonal() + values[:, -1]
