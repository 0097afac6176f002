"""The start of a fit: the number of latents, each row's code, warm flows and the targets."""

from dataclasses import dataclass, replace

from ..._environments.limits import refuse_few_rows
from ..._environments.read import SPARE_ROWS
from ..._isolation import own_stream
from ..._model.curves import Curves
from ..._model.families import terms_of
from ..._model.graphs import MAX_FULL
from ..._model.terms import Terms
from ..effort import Effort, Stages
from ..layout import Layout
from ..mode import Mode
from ..moments import measure
from ..request import Request
from ..rows import Rows
from ..training import Stage
from .coding import Coding, encode
from .dimension import Count
from .matching import discount, match, perfect_targets
from .ordered import divergences, ordered_start
from .pairs import find_pairs
from .targets import cover_targets, find_targets
from .warmup import warm_up

# A budget: times that the start is repeated because there are fewer distinct targets than latents.
RECOUNTS = 2
# A threshold: the mean log density ratio of an intervention on a latent whose noise is a tenth of its spread.
THIN_SHEET = 100.0
LEAST_RELIABILITY = 0.2  # a threshold, under which a direction of the codes is taken to be a spare one


@dataclass(frozen=True)
class Start:
    """The modes that the fit starts from. They decide nothing, as all take the same steps and are then weighed."""

    coding: Coding
    effort: Effort
    stages: Stages
    modes: list[Mode]


def _warm_modes(
    coding: Coding, effort: Effort, stages: Stages, unplaced: Layout, possible: Terms
) -> list[Mode]:
    """Flows that are trained without a graph, each with the targets that its moments suggest."""
    codes, noise, modes = coding.codes, coding.noise, list[Mode]()
    if noise is not None and noise.flow is not None:
        return [
            match(noise.flow, codes, codes.values.new_zeros(unplaced.targets.shape), noise.layout, possible)
        ]
    movable = unplaced.movable & (noise is None)
    for flow, offsets in warm_up(codes, movable, find_pairs(unplaced.groups), effort, stages.warm_up):
        moments = measure(flow, codes, offsets[None])[0]
        layout = (
            noise.layout
            if noise
            else perfect_targets(moments, find_targets(moments, unplaced, discount(moments))[0])
        )
        modes.append(match(flow, codes, offsets, _named_as(layout, modes), possible))
    return modes


def _named_as(layout: Layout, modes: list[Mode]) -> Layout:
    """An earlier mode's layout if it has the same targets, so that the two can share a batch."""
    return next((mode.layout for mode in modes if mode.layout.targets.equal(layout.targets)), layout)


def _other_modes(first: Mode, codes: Rows, effort: Effort, stages: Stages, possible: Terms) -> list[Mode]:
    """Starts for what warm flows miss, where the first of those leaves room for them.

    Curved mechanisms can make the experiments on two latents look alike, so one has every latent targeted. And if the
    rows lie on a thin sheet, which a warm flow inflates, new flows are trained in a causal order.
    """
    offsets, layout, modes = first.values["offsets"][:, 0], first.layout, []
    moments = measure(first.flow, codes, offsets[None])[0]
    if covering := cover_targets(moments, layout, discount(moments)):
        modes.append(match(first.flow, codes, offsets, layout := covering[0], possible))
    ratios = divergences(moments, layout)
    if isinstance(possible, Curves) and len(possible) and layout.allowed.any() and ratios.max() > THIN_SHEET:
        modes += ordered_start(codes, layout, possible, ratios, effort.ordered_starts, stages.ordered)
    return modes


def initialise(request: Request, given: Rows, count: Count, base: Stage) -> tuple[Start, int | None]:
    """Also returns the next most likely number of latents, if it is close."""
    refuse_few_rows(request.data, count.floor)
    estimate, most = count.n, min(map(len, request.data.values)) - SPARE_ROWS
    count = replace(count, n=min(estimate, most))
    for recounts_left in range(RECOUNTS, -1, -1):
        effort = request.effort.given(count.n)
        stages = Stages.of(effort, given, count.n, base)
        layout = request.layout(count.n, given.values.device)
        with own_stream(given.values.device):
            coding = encode(given, request, layout, stages)
        if coding is None:
            if max(request.knowledge.n_latents or 0, len(request.knowledge.names)) > MAX_FULL:
                raise ValueError(
                    f"The columns have measurement noise or missing values, with which there may be {MAX_FULL} "
                    f"latents, and {count.n} are asked for. Ask for fewer."
                )
            return initialise(request, given, Count(MAX_FULL, min(count.floor, MAX_FULL)), base)
        possible = terms_of(request.mechanisms, count.n).to(layout.log_prior)
        modes = _warm_modes(coding, effort, stages, layout, possible)
        distinct = min(
            max(mode.layout.targets.any(0).sum() for mode in modes),
            (coding.reliabilities > LEAST_RELIABILITY).sum(),
        )
        revised = count.given_targets(int(distinct))
        if revised == count or not recounts_left:
            break
        count = revised
    refuse_few_rows(request.data, min(estimate, revised.n + 1))  # the search may have run out of room
    assert coding is not None
    modes += [] if coding.noise else _other_modes(modes[0], coding.codes, effort, stages, possible)
    return Start(coding, effort, stages, modes), count.runner_up if revised == count else revised.n
