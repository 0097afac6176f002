"""The Laplace approximation for codes that are estimated with an error.

Such estimates are less regular than the latents: noise grows with the signal, and its tails are heavy. So the drift
takes part in the search for the mode, or weights would stand in for it. The noise terms get no t tails, as
each mixes several latents with noise, and its tails say nothing of their graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from ..._model.flow import through
from ..._model.residual import amplitude_scales, random_frequencies
from ..._model.terms import Terms
from ..estimate import Estimate
from ..initialise.noise.estimates import Estimates
from ..layout import Layout
from ..moments import Moments, nearest_plane
from ..rows import Rows
from ..training import Stage, counted
from .approximation import Approximation
from .escapes import with_escapes
from .expansion import Laplace
from .parameters import Parameters
from .prior import Prior
from .restarts import affine_laplace, spreads_of, standardised, with_cosines
from .terms import one_way, with_candidates, with_terms, without_cycles

NORMAL_TAILS = -2.0  # the tails' parameter of a t with 12,000 degrees of freedom
FIRST_DRIFT = 0.12  # the scale that the search for the mode starts from
ROUNDS = 3  # of Gauss-Newton steps and new scales of the drift; a budget
# A mechanism that levels off misses its child's mean by much where the parent is moved far. One search for the mode
# starts with this many times the drift in the means, or it would deny the edge to meet them.
LOOSE_MEANS = 10.0
# A threshold. Terms act on the residuals before the error is whitened away, which is right only while that is a small
# part of them. Beyond this share of their variance a latent has none: whitening would mix the latents' shapes, and
# fake edges.
MOST_ERROR = 0.25


def amplitudes_of(estimate: Estimate, estimates: Estimates, drawn: Rows) -> Tensor:
    """(n,): the residual layer's amplitude for each latent, as a share of its spread."""
    return estimates.bends.amplitudes(estimate.points[0].residual[:, :-1] @ _slopes(estimate, drawn))


def approximate_noisy(
    estimate: Estimate, estimates: Estimates, drawn: Rows, restarts: int, stage: Stage
) -> list[Approximation]:
    """From an estimate on ``drawn`` codes. The restarts share their mode, and differ in their cosines."""
    layout, flow, slopes = estimate.layout, estimate.flow_of(0), _slopes(estimate, drawn)
    point = _unlinked(estimate.points[0], Moments.of(flow(drawn.values.T)[0], None, drawn))
    variances, axes = torch.linalg.eigh(slopes @ estimates.error @ slopes.T)
    point = replace(
        point, noise=axes * variances.clamp(min=0).sqrt(), tails=torch.full_like(point.tails, NORMAL_TAILS)
    )
    codes = estimates.codes
    if codes.errors is not None:
        codes = replace(codes, errors=slopes.float() @ codes.errors @ slopes.float().T)
    start = affine_laplace(codes, flow, point, estimate.terms_of(0), layout, torch.zeros_like(layout.movable))

    def bent(laplace: Laplace) -> Laplace:
        head, measured = laplace.point.residual, spreads_of(laplace)
        spreads = (
            (measured.square() - (head[:, :-1] @ laplace.point.noise).square().sum(1)).clamp(min=1).sqrt()
        )
        frequencies = random_frequencies(head / measured[:, None])
        scales = amplitude_scales(
            spreads * estimates.bends.amplitudes(head[:, :-1] @ slopes), len(frequencies)
        )
        return with_cosines(
            replace(laplace, prior=replace(laplace.prior, movable=layout.movable)), frequencies, scales
        )

    with counted("Laplace approximation", 2 * ROUNDS + restarts, "round", stage) as bar:
        return approximate_with_errors(
            start, (1.0, LOOSE_MEANS), layout, estimate.possible, bent, restarts, bar
        )


def approximate_with_errors(
    start: Laplace,
    looseness: Sequence[float],
    layout: Layout,
    possible: Terms,
    widened: Callable[[Laplace], Laplace],
    count: int,
    bar: tqdm,
) -> list[Approximation]:
    """Search for a mode with each ``looseness`` of the means. The best is ``widened`` anew for each result."""
    start, possible = without_cycles(start, layout.graph_prior.required), possible.within(layout.allowed)

    def climbed(laplace: Laplace) -> Approximation:
        for _ in range(ROUNDS):
            found = Approximation.of(laplace.climbed())
            laplace = replace(found.laplace, prior=found.best)
            bar.update()
        return found

    def finished(mode: Approximation) -> Approximation:
        laplace = widened(replace(mode.laplace, prior=mode.best))
        found = Approximation.of(with_candidates(standardised(laplace), possible))
        bar.update()
        return found

    modes = [climbed(replace(start, prior=_loosened(start.prior, means))) for means in looseness]
    mode = max(modes, key=lambda found: float(found.evidence.logsumexp(0)))
    if escaping := with_escapes(replace(mode.laplace, prior=mode.best)):
        bar.total += ROUNDS
        mode = max(mode, climbed(escaping), key=lambda found: float(found.evidence.logsumexp(0)))
    possible = possible[possible.lasting | (possible.largest(mode.laplace.point.error_shares) < MOST_ERROR)]
    first = finished(mode)
    if (first.probable & (first.laplace.prior.curves == 0)).any():
        bar.total += ROUNDS + 1
        probable = one_way(first.laplace.model.terms[first.probable])
        curved = with_terms(replace(mode.laplace, prior=mode.best), probable, free=True)
        mode = climbed(without_cycles(curved, layout.graph_prior.required))
        first = finished(mode)
    return [first, *(finished(mode) for _ in range(1, count))]


def _slopes(estimate: Estimate, drawn: Rows) -> Tensor:
    """The (n, n) slopes of the plane that is nearest to the flow."""
    return nearest_plane(drawn.values.double(), through(estimate.flow_of(0), drawn.values)[0].double())[0]


def _unlinked(point: Parameters, moments: Moments) -> Parameters:
    """The same noise terms, taken for the latents, so that weights which noise leaves open stay small."""
    head = point.residual - point.weights @ point.residual
    means = moments.after(head[None]).gaussians()[0][0]
    return replace(point, residual=head, weights=0 * point.weights, interventions=pad(means, (1, 0)))


def _loosened(prior: Prior, means: float) -> Prior:
    return replace(prior, drift=FIRST_DRIFT, excess=pad(prior.excess[..., :-1], (0, 1), value=means))
