"""The steps in order, from checked environments to a fitted model and guide."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from .._isolation import isolated, own_stream
from .._model.families import terms_of
from .._model.graphs import MAX_FULL
from .._model.reduction import Reduction
from .assemble import assemble, without_latents
from .experiments import Approximated, Experiments
from .graphs.evidence import Evidence
from .graphs.posterior import weigh_graphs
from .initialise.clean import tame
from .initialise.coding import expected_codes
from .initialise.covariates import adjusted
from .initialise.dimension import Count, count_latents
from .initialise.missing import filled, whole_rows, with_gaps
from .initialise.reduce import unexplained
from .initialise.start import Start, initialise
from .laplace.noisy import approximate_noisy
from .program import pool
from .request import Notes, Request, Result
from .rounds import State, refined
from .rows import Rows
from .screen.approximate import approximate_screen
from .screen.screening import Screening
from .screen.survey import Survey, may_be_screen
from .svi import run_svi
from .training import Curve, Diverged, Stage, announced

RATES = (0.005, 0.0015, 0.0005)  # of learning, tried in turn if a fit diverges
FEW = 0.05  # an environment with a larger share of outliers keeps them for the checks, as a misfit


@dataclass(frozen=True)
class Fit:
    """The result's masks and probabilities are of all given rows."""

    result: Result
    notes: Notes
    rows: Rows  # for the checks, as the model's observation takes them
    curves: list[Curve]


def fit(request: Request, device: torch.device, progress: bool) -> Fit:
    """Run all steps, drawing on torch's global generator."""
    base = Stage("", RATES[0], 0, 0, progress, n_jobs=request.n_jobs)
    if may_be_screen(request):
        with isolated(torch.initial_seed(), device):
            stage = replace(base, curves=[])
            if screening := _screening(replace(request, room=min(request.room, MAX_FULL)), device, stage):
                return _of_screen(request, screening, stage)
    return _of_instruments(request, device, base)


def _screening(request: Request, device: torch.device, stage: Stage) -> Screening | None:
    """None if the data turn out to be no screen."""
    survey = Survey.of(request, device, stage)
    if (certain := survey.is_screen(request)) is False:
        return None
    if certain:
        request.on_targets(*survey.layout(request)[:2])
    screening = Screening.of(survey, request, stage)
    if certain:
        return screening
    if not screening.fitted.has_background and screening.layout.n == len(survey.lines.directions):
        return None
    request.on_targets(screening.layout, screening.probs)
    return screening


def _of_screen(request: Request, screening: Screening, stage: Stage) -> Fit:
    n = screening.layout.n
    restarts = request.effort.given(n).restarts
    if n:
        found = approximate_screen(screening, terms_of(request.mechanisms, n), restarts, stage)
        result = _weighed(found, request, stage)
    else:
        result = without_latents(screening.layout, screening.without_latents(stage), restarts)
    return Fit(
        result, _notes(request, result, [], None), screening.panel.checked_rows(request.data), stage.curves
    )


def _of_instruments(request: Request, device: torch.device, base: Stage) -> Fit:
    knowledge, (tables, covariate_effects) = request.knowledge, adjusted(request.data, device)
    given = Rows.split(tables)
    whole = filled(given)
    kept = tame(whole, knowledge.n_latents or min(request.room, knowledge.experiments))
    if knowledge.n_latents:
        count = Count(knowledge.n_latents, knowledge.n_latents)
    else:
        least, complete = max(1, len(knowledge.names)), whole_rows(given)
        shown = whole[kept if complete is None else kept & complete]
        with own_stream(device):
            count = count_latents(shown, knowledge.experiments, least, request.room, request.noise is True)
    del whole, tables
    noise, fitted = request.noise, kept
    if given.values.isnan().any():
        noise, fitted = with_gaps(request, given, kept, count.n, base)
    for rate in RATES:
        try:
            found = _attempt(request, noise, given[fitted], count, replace(base, rate=rate, curves=[]))
            break
        except (Diverged, torch.linalg.LinAlgError) as error:
            cause = error
    else:
        raise RuntimeError(
            f"The fit diverged {len(RATES)} times, at ever smaller learning rates ({cause}). Look for columns that "
            "take only a few values or span many orders of magnitude, and leave them out or take their logarithm."
        ) from cause

    result = found.result
    result.program.model._observation.covariate_effects = covariate_effects
    targeted = (result.program.guide.target_logits.exp() * result.program.model.targets.any(2)).sum(1)
    perturbed = targeted.to(result.perturbed)[given.environment].masked_scatter(fitted, result.perturbed)
    outliers = ~kept | torch.zeros_like(kept).masked_scatter(fitted, result.outliers)
    notes = replace(found.notes, rows_left_out=int(outliers.sum()))
    return replace(found, result=replace(result, outliers=outliers, perturbed=perturbed), notes=notes)


def _attempt(request: Request, noise: bool | Literal["auto"], rows: Rows, count: Count, base: Stage) -> Fit:
    start, runner_up = initialise(replace(request, noise=noise), rows, count, base)
    reduction = start.coding.reduction
    lost = unexplained(reduction, rows[rows.held_out]) if isinstance(reduction, Reduction) else []
    found = _approximated(start, rows, request)
    request.on_targets(found.layout, pool(found.targets).detach().exp())
    result = _weighed(found, request, base)
    if not result.program.is_finite():
        raise Diverged("a fitted parameter was not finite")
    few = torch.stack([part.float().mean() for part in rows.by_environment(result.outliers)]) <= FEW
    checked = rows[~(result.outliers & few[rows.environment])]
    return Fit(result, _notes(request, result, lost, runner_up), checked, base.curves)


def _approximated(start: Start, rows: Rows, request: Request) -> Approximated:
    """SVI, and the Laplace approximation for each restart."""
    coding, stage = start.coding, start.stages.svi
    possible = terms_of(request.mechanisms, start.layout.n)
    if coding.noise is not None:
        # The mixing that is kept must suit the guide, so it is fitted to drawn codes. Those are no evidence of edges.
        estimate = start.estimate(possible)
        if coding.noise.flow is None:
            estimate = run_svi(estimate, estimate.layout.certain, coding.codes, stage)
        state = State.of(estimate, start)
        restarts = approximate_noisy(
            state.estimate, coding.noise.estimates, coding.codes, start.effort.restarts, stage
        )
    else:
        state = refined(start, possible)
        restarts = state.approximations

    layout, targets = state.estimate.layout, state.targets.expand(len(restarts), -1, -1)
    with torch.no_grad():
        codes, targeted = expected_codes(coding.reduction, rows), -pool(targets)[:, 0].expm1()
    return Approximated(
        layout,
        targets,
        torch.arange(len(targeted), device=targeted.device),
        codes,
        state.approximations[0],
        restarts,
        lambda mode: Experiments.of(mode, targeted, coding.reduction, codes),
    )


def _weighed(found: Approximated, request: Request, stage: Stage) -> Result:
    """The last step."""
    with announced("weighing graphs", stage):
        allowed = found.layout.allowed
        evidence = [
            Evidence.of(each.likelihoods, allowed, each.laplace.model.terms) for each in found.restarts
        ]
        return assemble(found, evidence, weigh_graphs(evidence, found.layout.graph_prior), request)


def _notes(request: Request, result: Result, lost: list[float], runner_up: int | None) -> Notes:
    return Notes(
        temperature=1.0,
        rows_left_out=0,
        unexplained=lost,
        settled=result.settled,
        runner_up=runner_up,
        gain=result.gain if request.mechanisms == "auto" and result.layout.n <= MAX_FULL else None,
        noise_was_given=request.noise != "auto",
        agreement=result.agreement,
    )
