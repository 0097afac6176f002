"""The stages in order, from checked environments to a fitted model and guide."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from .._environments.knowledge import Knowledge
from .._environments.records import Environments
from .._model.mechanisms import Kind
from .._model.noisy import Variational
from .._model.reduction import Reduction
from .agreement import agreement
from .assemble import Program, assemble
from .clean import tame
from .coding import encode
from .dimension import Count, count_latents
from .effort import Effort, Stages
from .layout import Layout
from .linear import rounds as linear
from .misfit import overdispersion
from .neural import rounds as neural
from .neural.choice import choose
from .pairs import find_pairs
from .reduce import unexplained
from .rows import Rows
from .start import Start
from .training import Curve, Diverged, Stage
from .warmup import warm_up

RATES = (0.005, 0.0015, 0.0005)  # of learning, tried in turn if a fit diverges
RECOUNTS = 2  # times that the warm-up is repeated because there are fewer distinct targets than latents


@dataclass(frozen=True)
class Request:
    """The checked arguments of ``infer``. ``room`` is the most latents that the data leave room for."""

    data: Environments
    knowledge: Knowledge
    room: int
    mechanisms: Kind | Literal["auto"]
    noise: bool | Literal["auto"]
    effort: Effort
    n_jobs: int | None


@dataclass(frozen=True)
class Notes:
    """What a user should know of how the fit went, as plain values."""

    temperature: float
    rows_left_out: int
    unexplained: list[float]  # the share of each column's variance that n coordinates miss; empty under noise
    settled: bool  # whether SVI refined the most probable graph, or one much like it
    runner_up: int | None  # the next most likely n, if it is close
    gain: float | None  # over linear mechanisms, in nats a held-out row; None if the kind was given
    noise_was_given: bool
    agreement: list[float]  # between restarts, on each latent


@dataclass(frozen=True)
class Fit:
    program: Program
    layout: Layout
    notes: Notes
    rows: Rows  # as given, less the wild ones
    curves: list[Curve]


def fit(request: Request, device: torch.device, progress: bool) -> Fit:
    """Run all stages, drawing on torch's global generator."""
    knowledge = request.knowledge
    rows = Rows.split([torch.as_tensor(x, device=device) for x in request.data.values])
    rows = rows[tame(rows, knowledge.n_latents or min(request.room, knowledge.experiments))]
    if knowledge.n_latents:
        count = Count(knowledge.n_latents, knowledge.n_latents)
    else:
        least = max(1, len(knowledge.names))
        count = count_latents(rows, knowledge.experiments, least, request.room, request.noise is True)
    for rate in RATES:
        try:
            return _attempt(request, rows, count, rate, progress)
        except (Diverged, torch.linalg.LinAlgError) as error:
            cause = error
    raise RuntimeError(
        f"The fit diverged {len(RATES)} times, at ever smaller learning rates ({cause}). Look for columns that "
        "take only a few values or span many orders of magnitude, and leave them out or take their logarithm."
    ) from cause


def _attempt(request: Request, given: Rows, count: Count, rate: float, progress: bool) -> Fit:
    for recounts_left in range(RECOUNTS, -1, -1):
        effort = request.effort.given(count.n)
        base = Stage("", rate, 0, 0, progress, n_jobs=request.n_jobs)
        stages = Stages.of(effort, given, count.n, base)
        layout = Layout.of(request.knowledge, count.n, request.data.observational, given.values.device)
        coding = encode(given, request.noise, layout, request.knowledge.n_latents is not None, stages)
        reduction, rows, exact = coding.reduction, coding.rows, coding.exact
        flow = warm_up(rows, find_pairs(layout.groups), effort.starts, effort.restarts, stages.warm_up)
        start = Start.of(flow, rows, layout)
        revised = count.given_targets(min(int(start.layout.targets.any(0).sum()), coding.measured))
        if revised == count or not recounts_left:
            break
        count = revised

    if isinstance(reduction, Variational):
        rows = replace(rows, temperature=rows.temperature * overdispersion(start.moments, start.layout))
        start = replace(start, temperature=max(start.temperature, rows.temperature))
        stages = Stages.of(effort, rows, count.n, base)
    choice = choose(request.mechanisms, start, rows, stages)
    if choice.family == "linear":
        outcome = linear.compete(choice.start, rows, exact, effort, stages.linear)
    else:
        outcome = neural.compete(choice.family, choice.start, rows, exact, effort, stages)
    notes = Notes(
        temperature=outcome.evidence.temperature,
        rows_left_out=sum(len(x) for x in request.data.values) - int(outcome.kept.sum()),
        unexplained=unexplained(reduction, given[given.held_out]) if isinstance(reduction, Reduction) else [],
        settled=outcome.settled,
        runner_up=count.runner_up if revised == count else revised.n,
        gain=choice.gain,
        noise_was_given=request.noise != "auto",
        agreement=agreement(outcome, exact),
    )
    return Fit(assemble(outcome, reduction), outcome.layout, notes, given, base.curves)
