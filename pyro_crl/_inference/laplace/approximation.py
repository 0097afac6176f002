"""The Laplace approximation of the saturated model, for each value of the scales of drift and offsets."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..._model.drift import (
    DRIFT_FREEDOM,
    DRIFT_SCALES,
    FACTOR_FREEDOM,
    WEIGHT_DRIFT,
    spurious_effects,
)
from ..._model.mixing import OFFSET_SCALES
from ..._model.terms import OFF
from .expansion import Laplace, weights_of
from .gaussian import Block, Quadratic
from .mixture import TermPosterior
from .prior import Prior, log_prob_of_factors
from .secant import with_secants

SCALE_TOLERANCE = 20.0  # nats by which a scale must trail a smaller one, for no larger one to be tried
FACTOR_STEPS, FACTOR_DRAWS = 6, 100  # budgets of the search for the drift's factors


@dataclass(frozen=True)
class Approximation:
    """The likelihood of the mechanisms' coefficients under each choice of scales, times that choice's prior."""

    laplace: Laplace
    priors: list[Prior]
    likelihoods: Quadratic

    @classmethod
    def of(cls, laplace: Laplace) -> Self:
        laplace = _with_own_widths_fixed(laplace)
        first = cls._over_scales(laplace, laplace.prior)
        favoured = first._terms(laplace.prior.edges.T > 0).favoured(laplace.model.terms)
        if favoured.any():
            laplace = with_secants(laplace, first.best, favoured)
        if first.largest_drift > min(DRIFT_SCALES):
            return cls._over_scales(laplace, _shared_out(laplace, first.best))
        return cls._over_scales(laplace, laplace.prior) if favoured.any() else first

    @classmethod
    def _over_scales(cls, laplace: Laplace, factors: Prior) -> Self:
        """The evidence has one peak in each scale, and a sparser graph moves that down."""
        # One blur serves all scales. If it grew with them, its Occam factor would count against the large ones.
        blur = _drift_of_coefficients(laplace, factors.drift * factors.factors)
        priors, likelihoods, evidence = [], [], list[float]()
        for drift in DRIFT_SCALES:
            first = len(evidence)
            for offsets in OFFSET_SCALES if factors.movable.any() else [0.0]:
                priors.append(prior := replace(factors, drift=drift, offsets=offsets))
                own = _blurred(laplace.marginal(prior).likelihood, blur)
                likelihoods.append(own := replace(own, constant=own.constant + prior.log_prob_of_scales))
                evidence.append(float(own.constant + weights_of(own, laplace.prior).log_integral))
                if evidence[-1] < max(evidence[first:]) - SCALE_TOLERANCE:
                    break
            if max(evidence[first:]) < max(evidence) - SCALE_TOLERANCE:
                break
        return cls(laplace, priors, Quadratic.stack(likelihoods))

    @cached_property
    def evidence(self) -> Tensor:
        """Of the saturated model, under each of ``priors``."""
        return self.likelihoods.constant + weights_of(self.likelihoods, self.laplace.prior).log_integral

    @property
    def best(self) -> Prior:
        return self.priors[int(self.evidence.argmax())]

    @cached_property
    def probable(self) -> Tensor:
        """(G,) booleans: the terms that are more likely on than off under the saturated model, or that last."""
        graph = self.laplace.prior.edges.T > 0
        return self.probable_in(graph) | self.laplace.model.terms.lasting

    def probable_in(self, graph: Tensor) -> Tensor:
        return self._terms(graph).on > 0.5

    def _terms(self, graph: Tensor) -> TermPosterior:
        return TermPosterior.of(self.likelihoods, self.laplace.model.terms, graph)

    @property
    def largest_drift(self) -> float:
        """The scale of the latent that drifts most."""
        return self.best.drift * float(self.best.factors.max())

    @property
    def expected_drift(self) -> float:
        """The posterior mean of that scale."""
        scales = self.evidence.new_tensor([prior.drift for prior in self.priors])
        return float(self.evidence.softmax(0) @ scales * self.best.factors.max())


def _with_own_widths_fixed(laplace: Laplace) -> Laplace:
    """Hold a user's weights that need no parent at their estimates.

    One may be a width, which trades with its latent's scale. To first order, shrinking both would excuse any edge.
    """
    terms, (shared, _) = laplace.model.terms, laplace.point.flat()
    if not terms.lasting:
        return laplace
    fixed = (terms.least == 0).repeat_interleave(terms.size).to(shared) / OFF**2
    places = torch.arange(len(shared) - len(fixed), len(shared), device=shared.device)
    return laplace.informed(places, places, fixed)


def _blurred(likelihood: Quadratic, scales: Tensor) -> Quadratic:
    """Integrate out a drift of the coefficients, with these scales."""
    return Block.of(likelihood.slope, likelihood.precision, scales, likelihood.precision).leaving(likelihood)


def _drift_of_coefficients(laplace: Laplace, scales: Tensor) -> Tensor:
    """The scale of each one's drift, given those of the latents' own.

    A flow's error in one latent fakes effects between that one's neighbours. And a code's error grows with the signal,
    and passes the shape of one latent's law on to the others: so terms drift by its share of the variance of their
    latents' residuals, and the weights by as much of that as changes along a curved surface.
    """
    terms, point, errors = laplace.model.terms, laplace.point, laplace.point.error_shares
    spurious = spurious_effects(point.weights.hypot(terms.by_edge(point.curves).T), scales)
    uneven = laplace.prior.unevenness * errors.outer(errors).sqrt()
    weights = (WEIGHT_DRIFT / terms.units[1, :, None].abs()).hypot(uneven).hypot(spurious)
    bends = (spurious[terms.child] * terms.parents).amax(1)
    curves = terms.drift.hypot(bends[:, None] * terms.drift / terms.drift[:, :1])
    curves = curves.hypot(terms.largest(errors)[:, None])
    return torch.cat([(weights * (laplace.prior.edges > 0)).flatten(), curves.flatten()])


def _shared_out(laplace: Laplace, prior: Prior) -> Prior:
    """Share a drift out among the latents and the entries, by MacKay's fixed-point updates of their variances.

    An entry's t prior is replaced by a normal with its posterior mean variance. So an entry that the rows can't tell
    from a weight keeps the variance of the t, tails and all.
    """
    spare = DRIFT_FREEDOM - 2
    for _ in range(FACTOR_STEPS):
        scales, entries = prior.drift * prior.factors, prior.drift_scales
        standard = torch.where(entries > 0, laplace.draw(prior, FACTOR_DRAWS).drift / entries, 0)
        variance = standard.var(0)
        signal = (standard.mean(0).square() - variance / FACTOR_DRAWS) * prior.excess.square()
        determined = (1 - variance) * (entries > 0)
        excess = (spare + signal.clamp(min=0)) / (spare + determined)
        weighted = signal * (DRIFT_FREEDOM + determined) / (spare + signal.clamp(min=0))
        weighted, determined = (_by_latent(x.sum(0).clamp(min=0), scales) for x in (weighted, determined))
        squares = (scales.square() * weighted + FACTOR_FREEDOM * prior.drift**2) / (
            determined + FACTOR_FREEDOM
        )
        level = _likeliest_level(squares.sqrt())
        prior = replace(prior, drift=level, factors=squares.sqrt() / level, excess=excess.sqrt())
    return prior


def _likeliest_level(scales: Tensor) -> float:
    """The drift's scale, given the (n,) latents' own."""
    return max(
        DRIFT_SCALES,
        key=lambda level: math.log(DRIFT_SCALES[level]) + log_prob_of_factors(scales / level, FACTOR_FREEDOM),
    )


def _by_latent(values: Tensor, scales: Tensor) -> Tensor:
    """Sum (n, n + 1) values of the drift's entries, each pair's in proportion to its two latents' variances."""
    variances, pairs = scales.square(), values[:, :-1].tril(-1)
    shared = (pairs + pairs.T) * variances[:, None] / (variances[:, None] + variances)
    return shared.sum(1) + values.diagonal() + values[:, -1]
