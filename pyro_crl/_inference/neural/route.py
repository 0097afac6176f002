"""From the start to a result, if the mechanisms are not linear."""

from dataclasses import replace
from typing import Literal

import torch

from ..._model.flow import MarginalFlow
from ..._model.mechanisms import Kind
from ..effort import Stages
from ..initialise import start as initial
from ..initialise.coding import expected_codes
from ..initialise.pairs import find_pairs
from ..initialise.warmup import warm_up
from ..request import Result
from ..rows import Rows
from ..training import Stage
from .agreement import agreement
from .assemble import assemble
from .choice import choose
from .misfit import overdispersion
from .rounds import compete
from .start import Start


def fit_neural(
    asked: Kind | Literal["auto"], first: initial.Start, given: Rows, base: Stage
) -> tuple[Result | None, float | None]:
    """None if linear mechanisms are asked for or chosen. Then comes the gain over those, if there was a choice."""
    if asked == "linear":
        return None, None
    rows, layout, effort, stages = first.coding.codes, first.unplaced, first.effort, first.stages
    flow = first.flow
    if isinstance(flow, MarginalFlow):  # which can't undo what the instruments made of curved mechanisms
        pairs, movable = find_pairs(layout.groups), torch.zeros_like(layout.movable)
        flow = warm_up(rows, movable, pairs, effort.starts, effort.restarts, stages.warm_up)[0]
    rows = replace(rows, temperature=first.coding.information_lost)
    start = Start.of(flow, rows, layout)
    if first.coding.noise is not None:
        rows = replace(rows, temperature=rows.temperature * overdispersion(start.moments, start.layout))
        start = replace(start, temperature=max(start.temperature, rows.temperature))
        stages = Stages.of(effort, rows, layout.n, base)
    choice = choose(asked, start, rows, stages)
    if choice.family == "linear":
        return None, choice.gain
    exact = expected_codes(first.coding.reduction, given)
    outcome = compete(choice.family, choice.start, rows, exact, effort, stages)
    program, temperature = assemble(outcome, first.coding.reduction), outcome.evidence.temperature
    return Result(
        program,
        outcome.layout,
        given.held_out & False,
        outcome.settled,
        agreement(outcome, exact),
        temperature,
    ), choice.gain
