"""What the summary says of counts, covariates, background, direct effects and rows that escape."""

import math

import numpy as np

from .._environments.tables import listing
from .._model.escapes import log_odds_of
from .._model.screen import Screen
from .record import Record
from .text import TOP, some


def values(record: Record) -> list[str]:
    columns, observation = record.columns, record.program.model._observation
    sizes = (
        "each row's total as its depth"
        if columns.size_column is None
        else f"the sizes in {columns.size_column!r}"
    )
    lines = [f"Values: counts, negative binomial with {sizes}" if columns.counts else "Values: continuous"]
    if columns.covariates:
        lines.append(f"Covariates: {listing(covariate.name for covariate in columns.covariates)}")
    hidden = len(record.all_names) - record.n
    if isinstance(observation, Screen):
        hidden += len(observation.reduction.surface.state_root)
    if hidden or isinstance(observation, Screen):
        lines.append(f"Background factors, which no experiment targets: {hidden}")
    return lines


def direct_effects(record: Record) -> list[str]:
    observation, found = record.program.model._observation, dict[int, list[str]]()
    if not isinstance(observation, Screen) or not len(observation.reduction.places):
        return []
    sizes, counts = observation.reduction.direct[:, 1], record.columns.counts
    for k in sizes.abs().argsort(descending=True).tolist():
        e, column = observation.reduction.places[k].tolist()
        found.setdefault(e, []).append(
            f"{record.columns.fitted[column]} {sizes[k] / math.log(2) ** counts:+.1f}"
        )
    each = [
        f"{record.environments[e]} ({', '.join(found[e][:TOP])}{', …' * (len(found[e]) > TOP)})"
        for e in sorted(found)
    ]
    unit = "as log2 fold changes" if counts else "in standard deviations"
    return [f"Direct effects of experiments on single columns, {unit}", f"  {some(each)}"]


def escapes(record: Record) -> list[str]:
    model, places = record.program.model, np.flatnonzero(record.best_targets.any(1))
    if model._escapes is None or not len(places):
        return []
    shares = log_odds_of(model._escapes.standard[0, :, 0]).sigmoid()
    return [
        "Rows that escape their experiment's intervention",
        "  " + some([f"{record.environments[e]} {shares[e]:.0%}" for e in places]),
    ]
