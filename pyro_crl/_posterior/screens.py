"""What the summary says of counts, covariates, background, direct effects and rows that escape."""

import numpy as np

from .._environments.tables import listing
from .._model.screen import Screen
from .findings import Findings, unit
from .fitted import Fitted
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
    if encoder := record.encoder:
        reader = "the library's network" if encoder.name is None else f"your {encoder.name}"
        lines = [
            f"Values: rows of the shape {' x '.join(map(str, encoder.shape))}, which {reader} reads",
            f"Evidence: the {encoder.unseen:,} rows that the network was not trained on",
        ]
    if columns.covariates:
        lines.append(f"Covariates: {listing(covariate.name for covariate in columns.covariates)}")
    if (replicates := record.provenance.arguments.get("replicates", "None")) != "None":
        lines.append(f"Replicates: {replicates}")
    hidden = len(record.all_names) - record.n
    if isinstance(observation, Screen):
        hidden += len(observation.reduction.surface.state_root)
    if hidden or isinstance(observation, Screen):
        lines.append(f"Background factors, which no experiment targets: {hidden}")
    return lines


def direct_effects(record: Record) -> list[str]:
    """The sure effects of the experiments without a target, and those of the others that bypass their latent."""
    if record.effects is None:
        return []
    found, observation = Findings.of(record, record.effects), record.program.model._observation
    direct = np.zeros(found.certain.shape, bool)
    direct[found.direct] = True
    if isinstance(observation, Screen):
        direct[*observation.reduction.places.numpy().T] = True
    sizes, each = found.certain * direct, []
    for e in filter(lambda e: sizes[e].any(), record.experiments):
        places = np.argsort(-sizes[e], kind="stable")[: np.count_nonzero(sizes[e])]
        shown = ", ".join(f"{found.columns[j]} {found.effects[0, e, j]:+.2f}" for j in places[:TOP])
        each.append(f"{record.environments[e]} ({shown}{', …' * (len(places) > TOP)})")
    title = f"Direct effects of experiments on single columns ({unit(record.columns.counts)})"
    return [title.replace("₂", "2"), f"  {some(each)}"] if each else []


def escapes(record: Record) -> list[str]:
    shares, places = (
        Fitted(record.program.model, record.program.guide).escapes,
        np.flatnonzero(record.best_targets.any(1)),
    )
    if shares is None or not len(places):
        return []
    return [
        "Rows that escape their experiment's intervention",
        "  " + some([f"{record.environments[e]} {shares[e]:.0%}" for e in places]),
    ]
