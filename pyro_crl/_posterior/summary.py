"""The posterior as a few lines of text."""

import numpy as np
import pandas as pd

from .._model.graphs import MAX_FULL
from .._model.mechanisms import name_of
from .._model.noisy import Noisy, Variational
from .._model.own_noise import OwnVariational
from .._model.screen import Screen
from . import screens
from .checks import judge
from .identification import SOFT, coverage, perfection
from .links import CONFOUNDED, learned_nothing, links
from .record import Record
from .text import (
    NOTHING_LEARNED,
    SHOWN,
    describe,
    headlines,
    rounded,
    some,
    strongest,
    target_lines,
    wrap,
)

LISTED = 10  # undecided pairs, and unlinked ones


def summarise(record: Record, graphs: np.ndarray, probs: np.ndarray, edges: pd.DataFrame) -> str:
    names, verdict = record.latent_names, judge(record)
    failures = [str(found) for found in verdict.findings if found.failed]
    notes = [str(found) for found in verdict.findings if not found.failed]
    verdicts = headlines(verdict.targets_ok, verdict.graph_ok, bool(names))
    if not names:
        direct = screens.direct_effects(record)
        return _joined(
            [
                [no_latent(record)],
                outline(record),
                direct,
                screens.escapes(record),
                [*verdicts, *failures, *notes, *assumptions(record)],
            ]
        )
    paragraphs = [
        [*failures, *verdicts] if failures else [],
        _links(record),
        outline(record),
        _targets(record),
        screens.direct_effects(record),
        screens.escapes(record),
        _columns(record),
        [
            f"Most probable graph (probability {rounded(probs[0])}): {describe(graphs[0], names)}",
            *(
                f"Next (probability {rounded(p)}): {describe(graph, names)}"
                for graph, p in zip(graphs[1:2], probs[1:2], strict=True)
                if p >= SHOWN
            ),
        ],
        _edges(edges),
        [*[" ".join(verdicts)] * verdict.ok, *notes, *assumptions(record)],
    ]
    return _joined(paragraphs)


def no_latent(record: Record) -> str:
    cause = "no experiment moves more than a few columns"
    if record.encoder is not None:
        cause = "the network can't tell the environments apart, in rows that it was not trained on"
    return f"No latent was found: {cause}. So there is no graph."


def _joined(paragraphs: list[list[str]]) -> str:
    return "\n\n".join("\n".join(map(wrap, lines)) for lines in paragraphs if lines)


def _links(record: Record) -> list[str]:
    """Every linked pair, the first few of the others, and those that probably have a hidden common cause."""
    table = links(record)
    lines = [NOTHING_LEARNED] * learned_nothing(table) + [
        "Links between latents (probability of an edge either way)"
    ]
    for verdict in ("linked", "undecided", "unlinked"):
        rows = table[table.verdict == verdict]
        shown = rows if verdict == "linked" else rows.head(LISTED)
        lines += [
            f"  {verdict:<9}  {rounded(row.probability):>5}  {row.first} -- {row.second} (prior {row.prior:.2f})"
            for row in shown.itertuples()
        ]
        if len(rows) > len(shown):
            lines.append(f"  {verdict:<9}  {_count(len(rows) - len(shown), 'more pair')}")
    if len(rows := table[table.confounded > CONFOUNDED]):
        lines.append("Hidden common causes (probability of one)")
        lines += [
            f"  {rounded(row.confounded):>5}  {row.first} <-> {row.second}" for row in rows.itertuples()
        ]
    return lines if len(table) else []


def outline(record: Record) -> list[str]:
    notes, n = record.notes, len(record.latent_names)
    sizes = f"{sum(len(z) for z in record.latents):,} rows"
    sizes += f", {_count(len(record.columns.fitted), 'column')}" * (record.encoder is None)
    lines = [f"{_count(n, 'latent')} from {len(record.environments)} environments ({sizes})"]
    if record.left_out:
        lines.append(f"Left out, having too few rows: {some([str(name) for name in record.left_out])}")
    if notes.runner_up:
        lines.append(
            f"The number of latents is an estimate; the runner-up is {notes.runner_up}. n_latents= sets it."
        )
    if notes.gain is None:
        reason = "as given" if len(record.all_names) <= MAX_FULL else f"as always beyond {MAX_FULL} latents"
    else:
        reason = "chosen from the data" + (
            f" ({notes.gain:.2f} nats a row above linear)" if notes.gain else ""
        )
    return [
        *lines,
        *[f"Mechanisms: {name_of(record.program.model._mechanisms.kind)}, {reason}"] * bool(n),
        *screens.values(record),
        *[_noise(record)] * (record.encoder is None),
        *_clipped(record),
        *_drift(record),
    ]


def _instruments(record: Record) -> Variational | None:
    observation = record.program.model._observation
    return observation.reduction if isinstance(observation, Noisy) else None


def _clipped(record: Record) -> list[str]:
    observation = record.program.model._observation
    limits = (
        getattr(observation.reduction, "limits", None) if isinstance(observation, Noisy | Screen) else None
    )
    if limits is None:
        return []
    names = [str(record.columns.fitted[j]) for j in limits.isfinite().any(0).nonzero()[:, 0]]
    return [f"Clipped at a limit, and fitted as censored: {some(names)}"]


def _noise(record: Record) -> str:
    verdict = f"Measurement noise: {'not modelled' if record.reliabilities is None else 'modelled'}"
    if record.columns.counts:
        return f"{verdict}, as that of counts"
    if isinstance(instruments := _instruments(record), OwnVariational):
        return f"{verdict}, by {type(instruments.law).__name__}"
    if record.notes.noise_was_given:
        return f"{verdict}, as given"
    if len(record.columns.fitted) == len(record.all_names):
        return f"{verdict}, as it can't be seen without more columns than latents"
    return (
        f"{verdict}, as the data show {'little or none' if record.reliabilities is None else 'signs'} of it"
    )


def _drift(record: Record) -> list[str]:
    model = record.program.model
    if model._drift is None:
        return []
    lines, sizes = [], model._drift_scales(model._fitted.all())
    if sizes.max() > SHOWN:
        worst = record.all_names[int(sizes.argmax())]
        lines.append(
            f"Environments drift in ways that no graph explains, latent {worst} the most (by about {sizes.max():.2f} "
            "standard deviations). The probabilities allow for that."
        )
    if model._fitted.all()["offset_scale"] > 0:
        lines.append(
            "Each environment's measurements have offsets of their own, which its latents are corrected for."
        )
    return lines


def _columns(record: Record) -> list[str]:
    if record.encoder is not None:
        return []
    noisy = record.reliabilities is not None
    lines = [
        "Columns that respond most" + ", and how much of each latent's variance the data measure" * noisy
    ]
    for i, (name, column) in enumerate(zip(record.latent_names, record.loadings.T, strict=True)):
        top = strongest(column, record.columns.fitted)
        lines.append(
            f"  {name}: {top}" + (f"; {record.reliabilities[i]:.0%} measured" if record.reliabilities else "")
        )
    return lines


def _targets(record: Record) -> list[str]:
    model, probs = record.program.model, record.program.guide.target_logits.exp().numpy()
    return target_lines(record.environments, record.all_names, model.targets.numpy(), probs)


def _edges(edges: pd.DataFrame) -> list[str]:
    likely = edges[edges.probability >= SHOWN]
    lines = [f"  {rounded(p):>5}  {cause} -> {effect}" for cause, effect, p in likely.itertuples(index=False)]
    if len(likely) < len(edges):
        lines.append(f"  <{SHOWN}  every {'other ' if len(likely) else ''}edge")
    return ["Edge probabilities", *lines] if lines else []


def assumptions(record: Record) -> list[str]:
    count = record.notes.rows_left_out
    lines = [f"Left out of the evidence as outliers: {_count(count, 'row')}."] if count else []
    if not record.latent_names:
        return lines
    if not record.program.model._interventions.cuts:
        return [*lines, SOFT]
    return [*lines, coverage(record.best_targets, record.groups), perfection(record.best_targets)]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
