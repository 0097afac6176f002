"""The start of a fit: the number of latents, each row's code, warm flows and the targets."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..._environments.limits import refuse_few_rows
from ..._environments.read import SPARE_ROWS
from ..._isolation import own_stream
from ..._model.curves import Curves
from ..._model.flow import Flow
from ..._model.graphs import MAX_FULL
from ..._model.terms import Terms
from ..effort import EFFORTS, Effort, Stages
from ..estimate import Estimate
from ..layout import Layout
from ..moments import Moments, measure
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
OFFSET_STARTS = 3  # for each spare flow of the default warm-up; a budget
# For each of the warm-up's; a budget. Only a few flows in a hundred escape the local optima that fold a sheet.
ORDERED_STARTS = 24
LEAST_RELIABILITY = 0.2  # a threshold, under which a direction of the codes is taken to be a spare one


@dataclass(frozen=True)
class Start:
    """``unplaced`` is the layout before any targets were found, and ``offsets`` are (restarts, E, n)."""

    coding: Coding
    effort: Effort
    stages: Stages
    unplaced: Layout
    layout: Layout
    flow: Flow
    offsets: Tensor

    @classmethod
    def of(
        cls, coding: Coding, effort: Effort, stages: Stages, unplaced: Layout, offsets: bool = False
    ) -> Self:
        """With ``offsets``, the flows are trained with an offset for each environment's codes."""
        codes, pairs, noise = coding.codes, find_pairs(unplaced.groups), coding.noise
        if noise is not None and noise.flow is not None:
            shifts = codes.values.new_zeros(1, len(codes.sizes), unplaced.n)
            return cls(coding, effort, stages, unplaced, noise.layout, noise.flow, shifts)
        movable = unplaced.movable & offsets
        flow, shifts = warm_up(codes, movable, pairs, effort.starts, effort.restarts, stages.warm_up)
        if noise is None:
            best = measure(flow.select(pairs.new_zeros(1)), codes, shifts[:1])[0]
            layout = perfect_targets(best, find_targets(best, unplaced, discount(best))[0])
        else:
            layout = noise.layout
        return cls(coding, effort, stages, unplaced, layout, flow, shifts)

    def covering(self) -> Self | None:
        """With every latent targeted, if environments that share a latent can spare one."""
        best = self._moments()
        found = cover_targets(best, self.layout, discount(best))
        return found and replace(self, layout=found[0])

    def in_order(self, possible: Terms) -> Estimate | None:
        """From new flows, trained in a causal order. None unless mechanisms may curve and rows lie on a thin sheet."""
        best, starts = self._moments(), ORDERED_STARTS * self.effort.starts
        ratios = divergences(best, self.layout)
        curved = isinstance(possible, Curves) and len(possible) and self.layout.allowed.any()
        if not (curved and ratios.max() > THIN_SHEET):
            return None
        codes, possible = self.coding.codes, possible.to(best.scatter)
        return ordered_start(
            codes, self.layout, possible, ratios, starts, self.effort.restarts, self.stages.ordered
        )

    def _moments(self) -> Moments:
        """Of the best flow."""
        return measure(
            self.flow.select(self.layout.choice.new_zeros(1)), self.coding.codes, self.offsets[:1]
        )[0]

    def with_offsets(self) -> Self:
        stages = replace(self.stages, warm_up=self.stages.offsets)
        usual = EFFORTS["default"].given(self.layout.n)
        spare = usual.starts - usual.restarts
        effort = replace(self.effort, starts=self.effort.restarts + OFFSET_STARTS * spare)
        return self.of(self.coding, effort, stages, self.unplaced, offsets=True)

    def estimate(self, possible: Terms) -> Estimate:
        return match(self.flow, self.coding.codes, self.offsets, self.layout, possible)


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
        start = Start.of(coding, effort, stages, layout)
        distinct = min(start.layout.targets.any(0).sum(), (coding.reliabilities > LEAST_RELIABILITY).sum())
        revised = count.given_targets(int(distinct))
        if revised == count or not recounts_left:
            break
        count = revised
    refuse_few_rows(request.data, min(estimate, revised.n + 1))  # the search may have run out of room
    return start, count.runner_up if revised == count else revised.n
