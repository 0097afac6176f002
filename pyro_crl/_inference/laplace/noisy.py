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

from ..._model.drift import used_entries
from ..._model.flow import through
from ..._model.saturated import error_shares
from ..._model.sites import Sites
from ..._model.terms import Terms
from ..initialise.noise.estimates import Estimates
from ..mode import Mode, intervened
from ..moments import Moments, nearest_plane
from ..rows import Rows
from ..space import WEIGHTS, weights_of
from ..training import Stage, counted
from .approximation import Approximation
from .at_mode import spreads_of, standardised, with_cosines
from .escapes import with_escapes
from .expansion import Laplace
from .saturated import Saturated
from .terms import is_free, one_way, with_candidates, with_terms, without_cycles

NORMAL_TAILS = -2.0  # the tails' parameter of a t with 12,000 degrees of freedom
FIRST_DRIFT = 3  # the place, among the drift's scales, of the one that the search for the mode starts from
ROUNDS = 3  # of Gauss-Newton steps and new scales of the drift; a budget
# A mechanism that levels off misses its child's mean by much where the parent is moved far. One search for the mode
# starts with this many times the drift in the means, or it would deny the edge to meet them.
LOOSE_MEANS = 10.0
# A threshold. Terms act on the residuals before the error is whitened away, which is right only while that is a small
# part of them. Beyond this share of their variance a latent has none: whitening would mix the latents' shapes, and
# fake edges.
MOST_ERROR = 0.25


def amplitudes_of(mode: Mode, estimates: Estimates, drawn: Rows) -> Tensor:
    """(n,): the residual layer's amplitude for each latent, as a share of its spread."""
    return estimates.bends.amplitudes(mode.values["unmixing"][:, :-1] @ _slopes(mode, drawn))


def approximate_noisy(
    mode: Mode, possible: Terms, estimates: Estimates, drawn: Rows, count: int, stage: Stage
) -> list[Approximation]:
    """From a mode on ``drawn`` codes. The results share their peak, and differ in their cosines."""
    slopes, codes = _slopes(mode, drawn), estimates.codes
    variances, axes = torch.linalg.eigh(slopes @ estimates.error @ slopes.T)
    values = _unlinked(mode.values, Moments.of(mode.flow(drawn.values.T)[0], None, drawn))
    if codes.errors is not None:
        codes = replace(codes, errors=slopes.float() @ codes.errors @ slopes.float().T)
    start = with_errors(replace(mode, values=values), codes, axes * variances.clamp(min=0).sqrt())

    # Other sites that may be off join at 0 once the peak is found. Beneath shaped noise terms, a correlation would
    # take the place of any edge whose mechanism the terms fit only roughly, whatever the experiments say.
    held = dict.fromkeys(start.saturated.space.mixtures[1:-1], start.values["tails"].new_zeros(()))
    start = Laplace.at(
        start.saturated, {k: x for k, x in start.values.items() if k not in held}, start.widths | held
    )

    def bent(laplace: Laplace) -> Laplace:
        linear = laplace.values["unmixing"][:, :-1]
        errors = (linear @ laplace.values["code_error"]).square().sum(1)
        spreads = (spreads_of(laplace).square() - errors).clamp(min=1).sqrt()
        widths = {name: width for name, width in laplace.widths.items() if name not in held}
        laplace = replace(
            laplace, saturated=replace(laplace.saturated, movable=mode.layout.movable), widths=widths
        )
        return with_cosines(laplace, spreads * estimates.bends.amplitudes(linear @ slopes))

    with counted("Laplace approximation", 2 * ROUNDS + count, "round", stage) as bar:
        return approximate_with_errors(start, (1.0, LOOSE_MEANS), possible, bent, count, bar)


def with_errors(mode: Mode, codes: Rows, root: Tensor, unevenness: float = 0.0) -> Laplace:
    """At a mode whose codes have an error, with this (n, n) root of its covariance after the flow."""
    values = mode.values | {"code_error": root, "tails": root.new_full(root.shape[:1], NORMAL_TAILS)}
    saturated = Saturated.of(replace(mode, values=values), codes, torch.zeros_like(mode.layout.movable))
    return standardised(Laplace.at(replace(saturated, unevenness=unevenness), values, {"tails": 0 * root[0]}))


def approximate_with_errors(
    start: Laplace,
    looseness: Sequence[float],
    possible: Terms,
    widened: Callable[[Laplace], Laplace],
    count: int,
    bar: tqdm,
) -> list[Approximation]:
    """Search for a peak with each ``looseness`` of the means. The best is ``widened`` anew for each result."""
    start, possible = without_cycles(start), possible.within(start.saturated.graph)

    def climbed(laplace: Laplace) -> Approximation:
        for _ in range(ROUNDS):
            found = Approximation.of(laplace.climbed())
            laplace = found.at_best
            bar.update()
        return found

    def finished(peak: Approximation) -> Approximation:
        found = Approximation.of(with_candidates(standardised(widened(peak.at_best)), possible))
        bar.update()
        return found

    peak = max(
        (climbed(_loosened(start, means)) for means in looseness), key=lambda found: found.log_evidence
    )
    if escaping := with_escapes(peak.at_best):
        bar.total += ROUNDS
        peak = max(peak, climbed(escaping), key=lambda found: found.log_evidence)
    possible = possible[possible.lasting | (possible.largest(error_shares(peak.laplace.values)) < MOST_ERROR)]
    first = finished(peak)
    if (first.probable & ~is_free(first.laplace)).any():
        bar.total += ROUNDS + 1
        probable = one_way(first.laplace.saturated.terms[first.probable])
        peak = climbed(without_cycles(with_terms(peak.at_best, probable, free=True)))
        first = finished(peak)
    return [first, *(finished(peak) for _ in range(1, count))]


def _slopes(mode: Mode, drawn: Rows) -> Tensor:
    """The (n, n) slopes of the plane that is nearest to the flow."""
    return nearest_plane(drawn.values.double(), through(mode.flow, drawn.values)[0].double())[0]


def _unlinked(values: Sites, moments: Moments) -> Sites:
    """The same noise terms, taken for the latents, so that weights which noise leaves open stay small."""
    head = values["unmixing"] - weights_of(values) @ values["unmixing"]
    means = moments.after(head[None]).gaussians()[0][0, ..., 0]
    return (
        values | {"unmixing": head, WEIGHTS: 0 * values[WEIGHTS]} | intervened(means, torch.ones_like(means))
    )


def _loosened(laplace: Laplace, means: float) -> Laplace:
    n, values = laplace.saturated.layout.n, laplace.values
    widths = pad(torch.ones(n, n), (0, 1), value=means)[used_entries(n)].to(values["drift"])
    values = values | {"drift_scale": torch.full_like(values["drift_scale"], FIRST_DRIFT)}
    return Laplace.at(laplace.saturated, values, laplace.widths | {"drift": widths})
