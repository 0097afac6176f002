"""The Laplace approximation at a mode, and the same mode under one graph."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.residual import amplitude_scales, random_frequencies
from ..._model.terms import Terms
from ..initialise.matching import marginals, standardising
from ..mode import Mode
from ..moments import Moments
from ..rows import Rows
from ..space import CURVES, WEIGHTS, weights_of
from .approximation import Approximation
from .escapes import with_escapes
from .expansion import STEPS, Laplace
from .saturated import Saturated
from .terms import is_free, with_candidates, with_terms, without_cycles

STEPPED_ROWS = 1_500_000  # a budget: rows times Gauss-Newton steps, for the mixing that is kept


def approximate(
    mode: Mode, possible: Terms, codes: Rows, amplitudes: Tensor | None = None, rounds: int = 1
) -> Approximation:
    """Give the mode's mixing a residual layer, and expand around the peak.

    That is done again, up to ``rounds`` times in all, with any further terms or wider priors that are called for.
    The layer may move each latent by its spread. Drawn codes come with the (n,) shares of that which the instruments
    leave in doubt, and have no offsets.
    """
    saturated = Saturated.of(mode, codes, mode.layout.movable & (amplitudes is None))
    laplace, allowed = (
        standardised(Laplace.at(saturated, mode.values, {})),
        possible.within(mode.layout.allowed),
    )
    spreads = spreads_of(laplace)
    laplace = with_cosines(laplace, spreads if amplitudes is None else amplitudes * spreads)
    for left in range(rounds - 1, -1, -1):
        peak = without_cycles(laplace).climbed()
        found = Approximation.of(with_candidates(peak, allowed))
        if escaping := with_escapes(peak):
            rival = Approximation.of(with_candidates(escaping.climbed(), allowed))
            found = max(found, rival, key=lambda each: each.log_evidence)
        wide = found.at_best
        tried = wide.saturated.terms.same(laplace.saturated.terms).any(1)
        if not left or ((tried >= found.probable).all() and not found.has_widened):
            break
        laplace = with_terms(wide, wide.saturated.terms[is_free(wide) | found.probable], free=True)
    return found


def standardised(laplace: Laplace) -> Laplace:
    """The scale of a latent moves as its mechanism is fitted. Any that no term reads yet gets new units."""
    terms = laplace.saturated.terms
    units = torch.where(terms.parents.any(0), terms.units, standardising(laplace.unmixed.scatter))
    return Laplace.at(
        replace(laplace.saturated, terms=replace(terms, units=units)), laplace.values, laplace.widths
    )


def spreads_of(laplace: Laplace) -> Tensor:
    """The measured latents' standard deviations over all rows."""
    return 1 / standardising(laplace.unmixed.scatter)[1]


def with_cosines(laplace: Laplace, amplitudes: Tensor, count: int | None = None) -> Laplace:
    """Add random cosines to an affine residual layer, with weights of 0, which may move the latents by so much."""
    head = laplace.values["unmixing"]
    frequencies = random_frequencies(head / spreads_of(laplace)[:, None], count)
    scales = amplitude_scales(amplitudes, len(frequencies))
    saturated = replace(laplace.saturated, first=head, frequencies=frequencies, scales=scales)
    return Laplace.at(saturated, laplace.values | {"residual": 0 * scales}, laplace.widths)


def under_graph(found: Approximation, graph: Tensor, terms: Terms, codes: Rows) -> Laplace:
    """At the peak of the model that has only these edges and terms, and the most probable scale of the offsets.

    It is fitted to ``codes``, of which ``found`` may have taken only some.
    """
    laplace = found.at_best
    if not terms.same(laplace.saturated.terms).any(1).all():
        laplace = with_terms(laplace, replace(terms, units=laplace.saturated.terms.units), free=True)
    kept, point = laplace.saturated.terms.same(terms).any(1), laplace.values
    masks = found.probable_singles(graph) | {WEIGHTS: pad(graph.T, (0, 1)), CURVES: kept[:, None]}
    values = point | {name: point[name] * mask for name, mask in masks.items()}
    widths = laplace.widths | masks
    # One start keeps the noise terms as they are, and the other is the approximation's own answer.
    eye = torch.eye(len(graph)).to(point[WEIGHTS])
    change = torch.linalg.solve(eye - weights_of(values), eye - weights_of(point))
    latents = Moments(laplace.unmixed.scatter[None], eye.new_zeros(1)).after(pad(change, (0, 1))[None])
    starts = (
        values | {"unmixing": change @ values["unmixing"]} | marginals(latents),
        laplace.mean(replace(laplace, values=values, widths=widths).prior),
    )
    saturated, own = replace(laplace.saturated, graph=graph), laplace.saturated.terms[kept].under(graph)
    fits = (with_terms(Laplace.at(saturated, start, widths), own) for start in starts)
    best = max(fits, key=lambda fit: fit.saturated.log_likelihood(fit.values) + fit.prior.log_prob(fit.flat))
    if len(codes.values) > len(saturated.codes.values):
        best = best.climbed(2 * STEPS)
        best = Laplace.at(replace(best.saturated, codes=codes), best.values, best.widths)
    return best.climbed(max(2, min(2 * STEPS, STEPPED_ROWS // len(codes.values))))
