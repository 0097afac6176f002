"""Around the steps: telling a screen from other data, cleaning the rows, and retrying a fit that diverges."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._isolation import isolated, own_stream
from .._model import own_noise
from .._model.graphs import MAX_FULL
from .initialise.clean import tame
from .initialise.covariates import covariate_effects
from .initialise.dimension import Count, count_latents
from .initialise.heaps import Clipping, limits_of
from .initialise.missing import filled, whole_rows, with_gaps
from .request import Request
from .rows import Rows
from .screen.screening import Screening
from .screen.survey import Survey, may_be_screen
from .screen.wild import wild_rows
from .steps import Fit, finish_screen, run_steps
from .training import Diverged, Stage

RATES = (0.005, 0.0015, 0.0005)  # of learning, tried in turn if a fit diverges
TRIED_ROWS = 2000  # on which a user's law of the readings is tried; a budget


def fit(request: Request, device: torch.device, progress: bool) -> Fit:
    """Run all steps, drawing on torch's global generator."""
    for rate in RATES:
        stage = Stage("", rate, 0, 0, progress, n_jobs=request.n_jobs)
        try:
            found = _of_screen(request, device, stage) or _of_instruments(request, device, stage)
            if not found.result.program.is_finite():
                raise Diverged("a fitted parameter was not finite")
            return found
        except (Diverged, torch.linalg.LinAlgError) as error:
            cause = error
    raise RuntimeError(
        f"The fit diverged {len(RATES)} times, at ever smaller learning rates ({cause}). Look for columns that "
        "take only a few values or span many orders of magnitude, and leave them out or take their logarithm."
    ) from cause


def _of_screen(request: Request, device: torch.device, stage: Stage) -> Fit | None:
    """None if the data are no screen."""
    if not may_be_screen(request):
        return None
    wild, stage = wild_rows(request.data), replace(stage, curves=[])
    rest = replace(request, data=request.data.without(wild), room=min(request.room, MAX_FULL))
    with isolated(torch.initial_seed(), device):
        if not (screening := _screening(rest, device, stage)):
            return None
        found = finish_screen(rest, screening, stage)
    kept = ~torch.cat([torch.as_tensor(mask, device=device) for mask in wild])
    return _with_all_rows(found, request, kept, kept)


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


def _of_instruments(request: Request, device: torch.device, base: Stage) -> Fit:
    knowledge, data = request.knowledge, request.data
    given = read = Rows.split(
        [torch.as_tensor(x[:], dtype=torch.float64, device=device) for x in data.values]
    )
    effects = read.values[:0].clone()
    if data.columns.covariates:
        design = torch.as_tensor(np.concatenate(data.known)[:, :-1], device=device)
        effects = covariate_effects(read, design)
        given = replace(read, values=read.values - design @ effects, covariates=design)
    if request.own_noise is not None:
        own_noise.check(
            request.own_noise,
            given.sample(TRIED_ROWS).flatten(0, 1),
            limits_of(given),
            request.data.columns.fitted,
        )
    whole = filled(given)
    kept = tame(whole, knowledge.n_latents or min(request.room, knowledge.experiments))
    if n := (knowledge.n_latents if request.unseen is None else request.room):
        count = Count(n, n)
    else:
        least, complete = max(1, len(knowledge.names)), whole_rows(given)
        shown = whole[kept if complete is None else kept & complete]
        with own_stream(device):
            count = count_latents(shown, knowledge.experiments, least, request.room, request.noise is True)
    del whole
    noise, fitted = request.noise, kept if request.unseen is None else kept & request.unseen.to(device)
    if given.values.isnan().any():
        noise, fitted = with_gaps(request, given, kept, count.n, base)
    request = replace(request, clipping=Clipping(limits_of(read[fitted]), effects))
    del read
    found = run_steps(request, noise, given[fitted], count, replace(base, curves=[]))
    found.result.program.model._observation.covariate_effects = effects.cpu() if len(effects) else None
    return _with_all_rows(found, request, kept, fitted)


def _with_all_rows(found: Fit, request: Request, kept: Tensor, fitted: Tensor) -> Fit:
    """Extend the result from the rows that were ``fitted`` to all. Those that were not ``kept`` are outliers.

    A row that was not fitted is as probably perturbed as the others of its environment are on average.
    """
    result, sizes = found.result, [len(x) for x in request.data.values]
    own = result.perturbed.split([int(mask.sum()) for mask in fitted.split(sizes)])
    usual = torch.cat([p.mean().expand(size) for p, size in zip(own, sizes, strict=True)])
    perturbed = usual.masked_scatter(fitted, result.perturbed)
    outliers = ~kept | torch.zeros_like(kept).masked_scatter(fitted, result.outliers)
    notes = replace(found.notes, rows_left_out=int(outliers.sum()))
    return replace(found, result=replace(result, outliers=outliers, perturbed=perturbed), notes=notes)
