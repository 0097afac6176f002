"""The Laplace approximation of the saturated model, under each value of its discrete sites."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..._model.scale_mixtures import OFF, entries_of
from ..._model.sites import Sites
from ..space import CURVES, WEIGHTS
from ..traces import normal_of
from .expansion import Laplace, coefficients_of
from .gaussian import Block, Quadratic
from .hierarchy import refined
from .mixture import CoefficientPrior, TermPosterior
from .prior import Prior
from .secant import with_secants

LEVEL_TOLERANCE = (
    12.0  # nats by which a choice of the discrete sites must trail, for its neighbours not to be tried
)


@dataclass(frozen=True)
class Approximation:
    """The likelihood of the coefficients under each of some hypotheses, times that hypothesis's prior probability.

    A hypothesis is an expansion, which has its targets, and a prior, which has values of the other discrete sites.
    The first expansion is at the mode.
    """

    hypotheses: list[tuple[Laplace, Prior]]
    likelihoods: Quadratic
    has_widened: bool = False  # whether a discrete site has risen, so that the peak lies elsewhere

    @classmethod
    def of(cls, laplace: Laplace) -> Self:
        laplace = _with_own_widths_fixed(laplace)
        first = cls._over_levels(laplace, 0.0, 0.0)
        favoured = first._terms(laplace.saturated.graph).favoured(first.coefficients)
        if favoured.any():
            laplace = with_secants(laplace, first.best, first.coefficients, favoured)
        found = cls._over_levels(*refined(replace(laplace, values=first.best.values)))
        levels = laplace.saturated.space.levels
        return replace(
            found, has_widened=any(found.best.values[name] > laplace.values[name] for name in levels)
        )

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        likelihoods = (
            torch.cat(each) for each in zip(*(vars(part.likelihoods).values() for part in parts), strict=True)
        )
        return cls([each for part in parts for each in part.hypotheses], Quadratic(*likelihoods))

    @classmethod
    def _over_levels(cls, laplace: Laplace, correction: float, tolerance: float = LEVEL_TOLERANCE) -> Self:
        """The search spreads from the present values. The evidence has one peak, which no graph moves far."""
        levels, values = laplace.saturated.space.levels, laplace.values
        # The coefficients' drift stays as it is. If it grew with the other scales, its Occam factor would count
        # against the large ones.
        drift, constant = _drift_of_coefficients(laplace), correction + laplace.saturated.layout.log_prob
        found: dict[tuple[int, ...], tuple[float, Prior, Quadratic]] = {}
        waiting = [tuple(int(values[name]) for name in levels)]
        while waiting:
            if (choice := waiting.pop(0)) in found:
                continue
            chosen = {name: torch.full_like(values[name], k) for name, k in zip(levels, choice, strict=True)}
            prior = Prior.of(laplace.saturated, values | chosen, laplace.widths)
            own = laplace.marginal(prior).likelihood
            own = Block.of(own.slope, own.precision, drift, own.precision).leaving(own)
            own = replace(own, constant=own.constant + constant + prior.log_prob_of_choices)
            evidence = float(own.constant + coefficients_of(own, prior).log_integral)
            found[choice] = evidence, prior, own
            if evidence >= max(each[0] for each in found.values()) - tolerance:
                waiting += _neighbours(
                    choice, [*levels.values()], [_matters(laplace, name) for name in levels]
                )
        _, priors, likelihoods = zip(*found.values(), strict=True)
        return cls([(laplace, prior) for prior in priors], Quadratic.stack(list(likelihoods)))

    @property
    def laplace(self) -> Laplace:
        return self.hypotheses[0][0]

    @cached_property
    def coefficients(self) -> CoefficientPrior:
        return CoefficientPrior.of(self.laplace.saturated, self.laplace.prior)

    @cached_property
    def evidence(self) -> Tensor:
        """Of the saturated model, under each hypothesis."""
        return self.likelihoods.constant + coefficients_of(self.likelihoods, self.laplace.prior).log_integral

    @property
    def log_evidence(self) -> float:
        """Under the mode's own targets."""
        return float(self._at_mode.logsumexp(0))

    @cached_property
    def best(self) -> Prior:
        """Among those of the mode's own targets."""
        return self.hypotheses[int(self._at_mode.argmax())][1]

    @property
    def _at_mode(self) -> Tensor:
        return self.evidence[: sum(laplace is self.laplace for laplace, _ in self.hypotheses)]

    @property
    def at_best(self) -> Laplace:
        return replace(self.laplace, values=self.best.values)

    @cached_property
    def probable(self) -> Tensor:
        """(G,) booleans: the terms that are more likely on than off under the saturated model, or that last."""
        return self.probable_in(self.laplace.saturated.graph) | self.laplace.saturated.terms.lasting

    def probable_in(self, graph: Tensor) -> Tensor:
        return self._terms(graph).on > 0.5

    def probable_singles(self, graph: Tensor) -> Sites:
        """Likewise for the entries of each site that acts in every graph and may be off."""
        space, on = self.laplace.saturated.space, self._terms(graph).singles > 0.5
        start = space.shared[WEIGHTS].start
        places = {
            name: slice(space.shared[name].start - start, space.shared[name].stop - start)
            for name in space.mixtures[1:-1]
        }
        return {name: on[place].view(space.shapes[name]) for name, place in places.items()}

    def _terms(self, graph: Tensor) -> TermPosterior:
        return TermPosterior.of(self.likelihoods, self.coefficients, graph)


def _matters(laplace: Laplace, name: str) -> bool:
    return name != "offset_scale" or bool(laplace.saturated.movable.any())


def _neighbours(choice: tuple[int, ...], sizes: list[int], moving: list[bool]) -> list[tuple[int, ...]]:
    steps = [(k, value + step) for k, value in enumerate(choice) for step in (1, -1) if moving[k]]
    return [(*choice[:k], value, *choice[k + 1 :]) for k, value in steps if 0 <= value < sizes[k]]


def _with_own_widths_fixed(laplace: Laplace) -> Laplace:
    """Hold a user's weights that need no particular parent near their estimates.

    One may be a width, which trades with its latent's scale. To first order, shrinking both would excuse any edge.
    One that the parents share trades with their gates, and would let any parent stand in for the true one. So it is
    taken to be known as well as it would be if the gates were.
    """
    terms, shared = laplace.saturated.terms, laplace.flat[0]
    if not terms.lasting:
        return laplace
    places = torch.arange(len(shared), device=shared.device)[laplace.saturated.space.shared[CURVES]]
    known = laplace.marginal(laplace.prior).likelihood.precision.diagonal()[-len(places) :]
    widths, common = (
        mask.repeat_interleave(terms.size) for mask in (terms.least == 0, terms.parents.sum(1) > terms.least)
    )
    return laplace.informed(places, places, (common * known).masked_fill(widths, OFF**-2))


def _drift_of_coefficients(laplace: Laplace) -> Tensor:
    """The prior scale of each one's drift."""
    sites, scales = laplace.prior.sites, laplace.flat[0].new_zeros(laplace.saturated.space.coefficients)
    weights, curves = (
        normal_of(entries_of(sites[name]["fn"]))[1].expand_as(sites[name]["value"]).flatten()
        for name in ("weight_drift", "curve_drift")
    )
    scales[: len(weights)] = weights * laplace.saturated.graph.T.flatten()
    scales[len(scales) - len(curves) :] = curves
    return scales
