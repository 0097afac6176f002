"""From a screen's rows to its latents, its targets and each row's code."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..._model.escapes import log_odds_of
from ..._model.screen import Readout
from ..effort import Stages
from ..experiments import Experiments
from ..layout import Layout
from ..request import Request
from ..rows import Rows
from ..training import Stage, announced, counted
from . import loadings
from .codes import Codes, estimated_factors
from .columns import Columns
from .panel import Panel
from .perturbed import Intervention, Measurements
from .surface import FittedSurface, fit_surface
from .survey import Survey
from .table import Table

TARGET_TOLERANCE = 0.02  # the probability under which a target has no part in which rows are perturbed
MOST_UNTARGETED = 2  # latents; a budget
EXAMPLES = 512  # a budget: rows whose covariates and sizes are kept


@dataclass(frozen=True)
class Screening:
    """``probs`` is (E, T), over the layout's candidates."""

    table: Table
    columns: Columns
    codes: Codes
    layout: Layout
    probs: Tensor
    controls: Tensor
    panel: Panel
    fitted: FittedSurface
    design_effects: Tensor

    @classmethod
    def of(cls, survey: Survey, request: Request, stage: Stage) -> Self:
        (layout, probs, order), table = survey.layout(request), survey.table
        targeted, controls, like = layout.targets.any(1), table.among(request.data.controls), table.known
        directions, means = survey.lines.directions.to(like)[order], survey.lines.means.to(like)[:, order]
        columns = survey.columns.with_effects(survey.lines.effects.to(like))
        columns = loadings.with_latents(columns, survey.sums, table, directions, means)
        columns = replace(columns, direct=survey.shifts.direct.to(like) * ~(targeted | controls)[:, None])
        with counted("fitting the latents' loadings", loadings.PASSES + 1, "pass", stage) as bar:
            columns = loadings.refined(columns, table, targeted, controls, bar.update)
            estimated = estimated_factors(columns, table)
        panel = Panel.of(survey, layout, probs, controls)
        targets, means = layout.targets[panel.environments], columns.means[panel.environments]
        svi = Stages.of_screen(request.effort, stage)
        spare = min(MOST_UNTARGETED, (request.knowledge.n_latents or request.room) - layout.n, layout.n)
        fitted = fit_surface(estimated, panel.members, targets, means, columns.covariance, spare, svi)
        wider = survey.lines.widened(fitted.surface.n, request.knowledge.max_targets)
        layout, probs, _ = replace(survey, lines=wider).layout(request)
        with announced("estimating the codes", stage):
            codes = Codes.of(columns, table, fitted.surface)
        return cls(
            table,
            columns,
            codes,
            layout,
            probs,
            controls,
            panel,
            fitted,
            table.sizes.cpu() / survey.shifts.rows,
        )

    def with_noise_terms(self, to_noise: Tensor) -> Self:
        """With a lone row's prior in these (n, n) functions of its code, where it was in the surface's own.

        Otherwise a latent that is poorly measured would come out as a copy of one that is well measured.
        """
        surface, back, codes = deepcopy(self.fitted.surface), to_noise.inverse(), self.codes
        before, information = surface.spread.inverse(), codes.errors.double().inverse()
        surface.spread = back * (surface.spread.diagonal() * self.fitted.ratios**2) @ back.T
        expected = torch.linalg.solve(
            information + surface.spread.inverse(),
            (information + before) @ codes.expected.double()[..., None],
        )
        codes = replace(codes, expected=expected[..., 0].to(codes.expected))
        return replace(self, codes=codes, fitted=replace(self.fitted, surface=surface))

    def measurements(self, e: int, unmix: Callable[[Tensor], Tensor], linear: Tensor) -> Measurements:
        """Of one environment, given the map from codes to latents and its (n, n) linear part."""
        rows = self.table.rows_of(e)
        latents, errors = (
            unmix(self.codes.estimates[rows]),
            linear @ self.codes.errors[rows].double() @ linear.T,
        )
        factors, (values, signals) = self.columns.factors, self.codes.touched[e]
        touched = self.columns.direct[e] != 0
        law, dispersion = factors.law.of_columns(touched), factors.dispersion[touched]
        return Measurements(latents, errors, law, values.double(), signals.double(), dispersion.double())

    def experiments(
        self, measure: Callable[[int], Measurements], weights: Tensor, stage: Stage
    ) -> Experiments:
        """Under these (n, n) weights."""
        scatter, escapes, perturbed, direct = [], [], [], []
        with counted("finding the perturbed rows", len(self.probs), "experiment", stage) as bar:
            for e, (probs, choice) in enumerate(zip(self.probs, self.layout.choice.tolist(), strict=True)):
                rows, likely = measure(e), {choice, *(probs > TARGET_TOLERANCE).nonzero()[:, 0].tolist()}
                fits = {k: Intervention.of(rows, weights, self.layout.candidates[k]) for k in likely}
                scatter.append(fits[choice].scatter(rows, weights, self.layout.candidates[choice]))
                perturbed.append(torch.stack([probs[k] * fit.perturbed for k, fit in fits.items()]).sum(0))
                escapes.append(fits[choice].escapes)
                direct.append(fits[choice].direct)
                bar.update()
        readout, each = self._readout(torch.cat(direct)), torch.cat(perturbed)
        return Experiments(
            torch.stack(scatter),
            log_odds_of(torch.stack(escapes))[:, None],
            each,
            each < 0,
            readout,
            self._expected(),
        )

    def without_latents(self, stage: Stage) -> Experiments:
        none = self.probs.new_zeros(0, 0)
        return self.experiments(lambda e: self.measurements(e, Tensor.double, none), none, stage)

    def _expected(self) -> Rows:
        """The codes of all rows, with the controls as one environment."""
        environment = self.table.environment
        environment = environment.masked_fill(self.controls[environment], self.layout.observational or 0)
        return Rows(self.codes.expected, environment, environment < 0)

    def _readout(self, direct: Tensor) -> Readout:
        columns, table = self.columns, self.table
        return Readout(
            columns.factors.law.counts,
            columns.factors.relative,
            self.fitted.surface,
            table.limits,
            mean=table.centre,
            scale=table.scale,
            loadings=columns.factors.loadings,
            dispersion=columns.factors.dispersion,
            places=columns.direct.nonzero(),
            direct=torch.stack([direct.to(table.known), columns.direct[columns.direct != 0]], 1),
            examples=table.known[torch.randperm(len(table.known), device=direct.device)[:EXAMPLES]],
        )
