"""The five steps of inference. ``docs/inference.md`` describes each."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from .._model.families import terms_of
from .._model.graphs import MAX_FULL
from .._model.reduction import Reduction
from .assemble import assemble, without_latents
from .experiments import Approximated, Experiments
from .graphs.evidence import Evidence
from .graphs.posterior import weigh_graphs
from .initialise.coding import as_read, expected_codes
from .initialise.dimension import Count
from .initialise.reduce import unexplained
from .initialise.start import Start, initialise
from .laplace.noisy import approximate_noisy
from .laplace.targets import WithTargets
from .modes import Examined, fit_modes
from .request import Notes, Request, Result
from .rows import Rows
from .screen.approximate import approximate_screen
from .screen.screening import Screening
from .svi import run_svi
from .training import Curve, Stage, announced

MOST_OUTLIERS = 0.05  # a threshold: an environment with a larger share keeps them for the checks, as a misfit


@dataclass(frozen=True)
class Fit:
    """The result's masks and probabilities are of all given rows."""

    result: Result
    notes: Notes
    rows: Rows  # for the checks, as the model's observation takes them
    curves: list[Curve]
    # (E,): by how much replicates and covariates multiply the variance of each environment's mean; 1 outside a screen
    design_effects: Tensor


def run_steps(request: Request, noise: bool | Literal["auto"], rows: Rows, count: Count, stage: Stage) -> Fit:
    """From cleaned rows, and a first count of their latents, to the posterior."""
    # 1. Encode each row as n numbers.
    # 2. Make starts: flows that are warmed up without a graph, each with the targets that it suggests.
    start, runner_up = initialise(replace(request, noise=noise), rows, count, stage)
    reduction = start.coding.reduction
    lost = unexplained(reduction, rows[rows.held_out]) if isinstance(reduction, Reduction) else []

    # 3. Fit the saturated model, which has a weight for every ordered pair of latents, by SVI.
    # 4. Integrate out all but the mechanisms' coefficients, by a Laplace approximation. It may call for more SVI.
    found = _svi_and_laplace(start, rows, request)
    request.on_targets(found.layout, found.targets(0, found.modes[0].evidence.softmax(0)).exp())

    # 5. Weigh each graph by its evidence, which is now a Gaussian integral, and pool the modes.
    result = _graphs(found, request, stage)
    notes, ones = _notes(request, result, lost, runner_up), torch.ones(len(rows.sizes))
    return Fit(result, notes, _checked_rows(as_read(reduction, rows), result), stage.curves, ones)


def finish_screen(request: Request, screening: Screening, stage: Stage) -> Fit:
    """Steps 4 and 5 for a screen, which has its own first three."""
    n = screening.layout.n
    chains = request.effort.given(n).chains
    if n:
        found = approximate_screen(screening, terms_of(request.mechanisms, n), chains, stage)
        result = _graphs(found, request, stage)
    else:
        result = without_latents(screening.layout, screening.without_latents(stage), chains)
    notes, rows = _notes(request, result, [], None), screening.panel.checked_rows(request.data)
    return Fit(result, notes, rows, stage.curves, screening.design_effects)


def _svi_and_laplace(start: Start, rows: Rows, request: Request) -> Approximated:
    coding, stage, first = start.coding, start.stages.svi, start.modes[0]
    possible = terms_of(request.mechanisms, first.layout.n).to(first.terms.units)
    if coding.noise is None:
        examined, weights = fit_modes(start, possible)
        # The targets that any mode proposes are weighed at every mode, as held-out rows can't refute a needless one.
        proposal = (
            weights.log()[:, None, None] + torch.stack([each.proposal for each in examined])
        ).logsumexp(0)
        kept, modes = examined[0], [WithTargets.of(each.found, proposal) for each in examined]
    else:
        # The mixing that is kept must suit the guide, so it is fitted to drawn codes. Those are no evidence of edges.
        if coding.noise.flow is None:
            certain = first.layout.certain.expand(len(start.modes), -1, -1)
            first = max(
                run_svi(start.modes, certain, possible, coding.codes, stage), key=lambda each: each[1].sum()
            )[0]
        kept, count = Examined.of(first, start, possible), start.effort.chains
        if rival := kept.rival(possible):
            kept = Examined.of(rival, start, possible)
        each = approximate_noisy(kept.mode, possible, coding.noise.estimates, coding.codes, count, stage)
        modes, weights = (
            [WithTargets.of(found, kept.proposal) for found in each],
            kept.proposal.new_full((count,), 1 / count),
        )

    with torch.no_grad():
        codes = expected_codes(coding.reduction, rows)
    return Approximated(
        kept.mode.layout,
        torch.arange(len(codes.sizes), device=weights.device),
        codes,
        coding.codes,
        kept.found,
        [each.found for each in modes],
        weights,
        lambda k, hypotheses: modes[k].log_probs(hypotheses),
        lambda peak, targeted: Experiments.of(peak, targeted, coding.reduction, codes),
    )


def _graphs(found: Approximated, request: Request, stage: Stage) -> Result:
    with announced("weighing graphs", stage):
        evidence = [
            Evidence.of(each.likelihoods, each.coefficients, found.layout.allowed) for each in found.modes
        ]
        return assemble(found, evidence, weigh_graphs(evidence, found.layout.graph_prior), request)


def _checked_rows(rows: Rows, result: Result) -> Rows:
    few = torch.stack([part.float().mean() for part in rows.by_environment(result.outliers)]) <= MOST_OUTLIERS
    return rows[~(result.outliers & few[rows.environment])]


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
