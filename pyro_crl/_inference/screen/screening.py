"""From a screen's rows to its latents, its targets and each row's code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..._model.screen import Readout
from ..experiments import Experiments
from ..layout import Layout
from ..request import Request
from ..rows import Rows
from ..training import Stage, counted
from . import codes
from .codes import Codes
from .columns import Columns
from .perturbed import Intervention, Measurements
from .survey import Survey
from .table import Table

WORTH_FITTING = (
    0.02  # the probability of a target, under which the rows' chances of being perturbed leave it out
)
EXAMPLES = 512  # rows whose covariates and sizes are kept


@dataclass(frozen=True)
class Screening:
    """``probs`` is (E, T), over the layout's candidates."""

    table: Table
    columns: Columns
    codes: Codes
    layout: Layout
    probs: Tensor
    clarity: Tensor
    controls: Tensor
    curvature: float  # the bends' size, as a share of the linear part's

    @classmethod
    def of(cls, survey: Survey, request: Request, stage: Stage) -> Self:
        (layout, probs, order), table = survey.layout(request), survey.table
        targeted, controls, like = layout.targets.any(1), table.among(request.data.controls), table.known
        directions, means = survey.lines.directions.to(like)[order], survey.lines.means.to(like)[:, order]
        columns = codes.with_latents(survey.columns, survey.sums, table, directions, means)
        columns = replace(columns, direct=survey.shifts.direct.to(like) * ~(targeted | controls)[:, None])
        with counted("fitting the latents' loadings", codes.PASSES + 2, "pass", stage) as bar:
            columns = codes.refined(columns, table, targeted, controls, bar.update)
            found, columns = Codes.of(columns, table).standardised(columns)
        return cls(
            table,
            columns,
            found,
            layout,
            probs,
            survey.clarity.to(like),
            controls,
            codes.curvature(columns, survey.sums, found),
        )

    def measurements(self, e: int, unmix: Callable[[Tensor], Tensor], linear: Tensor) -> Measurements:
        """Of one environment, given the map from codes to latents and its (n, n) linear part."""
        rows = self.table.rows_of(e)
        latents, errors = (
            unmix(self.codes.estimates[rows]),
            linear @ self.codes.errors[rows].double() @ linear.T,
        )
        factors, (values, signals) = self.columns.factors, self.codes.touched[e]
        dispersion = factors.dispersion[self.columns.direct[e] != 0]
        return Measurements(
            latents, errors, factors.law, values.double(), signals.double(), dispersion.double()
        )

    def experiments(
        self, measure: Callable[[int], Measurements], weights: Tensor, stage: Stage
    ) -> Experiments:
        """Under these (n, n) weights."""
        scatter, escapes, perturbed, direct = [], [], [], []
        with counted("finding the perturbed rows", len(self.probs), "experiment", stage) as bar:
            for e, (probs, choice) in enumerate(zip(self.probs, self.layout.choice.tolist(), strict=True)):
                rows, likely = measure(e), {choice, *(probs > WORTH_FITTING).nonzero()[:, 0].tolist()}
                fits = {k: Intervention.of(rows, weights, self.layout.candidates[k]) for k in likely}
                scatter.append(fits[choice].scatter(rows, weights, self.layout.candidates[choice]))
                perturbed.append(torch.stack([probs[k] * fit.perturbed for k, fit in fits.items()]).sum(0))
                escapes.append(fits[choice].escapes)
                direct.append(fits[choice].direct)
                bar.update()
        readout, each = self._readout(torch.cat(direct)), torch.cat(perturbed)
        return Experiments(
            torch.stack(scatter),
            torch.stack(escapes)[:, None],
            each,
            each < 0,
            readout,
            self._expected(readout),
        )

    def without_latents(self, stage: Stage) -> Experiments:
        none = self.probs.new_zeros(0, 0)
        return self.experiments(lambda e: self.measurements(e, Tensor.double, none), none, stage)

    def _expected(self, readout: Readout) -> Rows:
        """The codes of each latent's anchor, and of the controls as one environment."""
        anchors, found, places = self.layout.anchors, [], []
        for e in sorted({*anchors[anchors >= 0].tolist(), *self.controls.nonzero()[:, 0].tolist()}):
            for chunk in self.table.chunks([e]):
                precision = readout.factors.precision(readout.spread)
                found.append(
                    readout.factors.posterior(chunk.x, chunk.known, readout.effects(e)[1], precision)[0]
                )
                places += [self.layout.observational if self.controls[e] else e] * len(chunk.x)
        return Rows(
            torch.cat(found)[:, : self.layout.n], anchors.new_tensor(places), anchors.new_tensor(places) < 0
        )

    def _readout(self, direct: Tensor) -> Readout:
        """A lone row's code has a prior that reaches as far as the experiments move each latent."""
        columns, table, targets = self.columns, self.table, self.layout.targets.to(self.columns.means)
        shares = (targets / targets.sum(0).clamp(min=1)).sum(1, keepdim=True)
        bends = columns.factors.bends
        assert bends is not None
        return Readout(
            columns.factors.law.counts,
            columns.factors.relative,
            mean=table.centre,
            scale=table.scale,
            loadings=columns.factors.loadings,
            dispersion=columns.factors.dispersion,
            frequencies=bends.frequencies,
            bend_weights=bends.weights,
            spread=columns.covariance + codes.BIMODAL * (shares * columns.means).T @ columns.means,
            places=columns.direct.nonzero(),
            direct=torch.stack([direct.to(shares), columns.direct[columns.direct != 0]], 1),
            examples=table.known[torch.randperm(len(table.known), device=shares.device)[:EXAMPLES]],
        )
