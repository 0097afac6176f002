"""The steps in order, from checked environments to a fitted model and guide."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .._isolation import own_stream
from .._model.families import terms_of
from .._model.mechanisms import Kind
from .._model.reduction import Reduction
from .assemble import assemble
from .graphs.evidence import Evidence
from .graphs.posterior import weigh_graphs
from .initialise.clean import tame
from .initialise.dimension import Count, count_latents
from .initialise.reduce import unexplained
from .initialise.start import Start, initialise
from .laplace.noisy import approximate_noisy
from .layout import Layout
from .program import Program
from .request import Notes, Request, Result
from .rounds import State, refined
from .rows import Rows
from .svi import run_svi
from .training import Curve, Diverged, Stage, announced

RATES = (0.005, 0.0015, 0.0005)  # of learning, tried in turn if a fit diverges
FEW = 0.05  # an environment with a larger share of outliers keeps them for the checks, as a misfit


@dataclass(frozen=True)
class Fit:
    program: Program
    layout: Layout
    notes: Notes
    rows: Rows  # as given, less the outliers
    outliers: Tensor  # a mask of all given rows
    curves: list[Curve]


def fit(request: Request, device: torch.device, progress: bool) -> Fit:
    """Run all steps, drawing on torch's global generator."""
    knowledge = request.knowledge
    rows = Rows.split([torch.as_tensor(x, device=device) for x in request.data.values])
    kept = tame(rows, knowledge.n_latents or min(request.room, knowledge.experiments))
    rows = rows[kept]
    if knowledge.n_latents:
        count = Count(knowledge.n_latents, knowledge.n_latents)
    else:
        least = max(1, len(knowledge.names))
        with own_stream(device):
            count = count_latents(rows, knowledge.experiments, least, request.room, request.noise is True)
    for rate in RATES:
        try:
            return _attempt(
                request, rows, kept, count, Stage("", rate, 0, 0, progress, n_jobs=request.n_jobs)
            )
        except (Diverged, torch.linalg.LinAlgError) as error:
            cause = error
    raise RuntimeError(
        f"The fit diverged {len(RATES)} times, at ever smaller learning rates ({cause}). Look for columns that "
        "take only a few values or span many orders of magnitude, and leave them out or take their logarithm."
    ) from cause


def _attempt(request: Request, rows: Rows, kept: Tensor, count: Count, base: Stage) -> Fit:
    start, runner_up = initialise(request, rows, count, base)
    reduction = start.coding.reduction
    lost = unexplained(reduction, rows[rows.held_out]) if isinstance(reduction, Reduction) else []
    result = _from_start(start, rows, request.mechanisms)
    if not result.program.is_finite():
        raise Diverged("a fitted parameter was not finite")
    outliers = ~kept.masked_scatter(kept, ~result.outliers)
    notes = Notes(
        temperature=1.0,
        rows_left_out=int(outliers.sum()),
        unexplained=lost,
        settled=result.settled,
        runner_up=runner_up,
        gain=result.gain if request.mechanisms == "auto" else None,
        noise_was_given=request.noise != "auto",
        agreement=result.agreement,
    )
    few = torch.stack([part.float().mean() for part in rows.by_environment(result.outliers)]) <= FEW
    checked = rows[~(result.outliers & few[rows.environment])]
    return Fit(result.program, result.layout, notes, checked, outliers.cpu(), base.curves)


def _from_start(start: Start, rows: Rows, kind: Kind | Literal["auto"]) -> Result:
    """The Laplace approximation for each restart, and then the graphs."""
    coding, stage = start.coding, start.stages.svi
    possible = terms_of(kind, start.layout.n)
    if coding.noise is not None:
        # The mixing that is kept must suit the guide, so it is fitted to drawn codes. Those are no evidence of edges.
        estimate = start.estimate(possible)
        if coding.noise.flow is None:
            estimate = run_svi(estimate, estimate.layout.certain, coding.codes, stage)
        state = State.of(estimate, start)
        with announced("Laplace approximation", stage):
            restarts = approximate_noisy(
                state.estimate, coding.noise.estimates, coding.codes, start.effort.restarts
            )
    else:
        state = refined(start, possible)
        restarts = state.approximations

    layout, targets = state.estimate.layout, state.targets.expand(len(restarts), -1, -1)
    with announced("weighing graphs", stage):
        evidence = [
            Evidence.of(each.likelihoods, layout.allowed, each.laplace.model.terms) for each in restarts
        ]
        graphs = weigh_graphs(evidence, layout.graph_prior)
        return assemble(
            coding, layout, state.approximations[0], restarts, evidence, graphs, targets, rows, kind
        )
