"""One self-contained HTML page about a fit."""

import io
import warnings
from base64 import b64encode
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._posterior.findings import Findings, unit
from .._posterior.links import CONFOUNDED, FAINT, LINKED, learned_nothing
from .._posterior.posterior import BasePosterior
from .._posterior.summary import assumptions, no_latent, outline
from .._posterior.text import NOTHING_LEARNED, rounded, some
from . import canvas, diagrams, heat_maps, images, markup, spreads, training
from .markup import table, tag
from .page import framed

CHECKED = (
    "The checks ask whether the model fits held-out rows, untargeted mechanisms stay the same, targets are cut from "
    "their causes, different starts agree, and every latent has a strong enough experiment."
)
NAMING = (
    "Experiments that change the measurements in the same way are taken to act on one hidden variable, or latent. "
    "Unless it was given a name, it borrows that of one of them, and is signed so that this experiment raises it."
)
EXPERIMENTS = (
    "The probability is that of the latent beside it, or of none. A perturbed row is one that has a target and did not "
    "escape the intervention."
)
CHANGED = " A column has changed if its effect's 90% interval excludes 0."
CHANGES = (
    "Each experiment's mean row less the control's, on one scale. In colour images grey is no change. In others, red "
    "is a rise and blue a fall."
)
VERDICTS = (
    f"A pair is linked from a probability of {LINKED}. It is unlinked if the data all but rule out an edge with a "
    f"standardised weight over {FAINT}. A fainter one may remain, so its probability need not be near 0. "
    "“Confounded” is the probability that a hidden cause acts on both latents."
)
SURE = 0.9  # the probability of a target under which it is written out
RIVAL = 0.01  # the least probability of a graph that is drawn
# Budgets, which keep the page light.
GROUP_COLUMNS, MOST_EFFECTS, MOST_COLUMNS = 8, 5000, 5000


def page(post: BasePosterior, envs: Any = None) -> str:
    """``envs`` are the fitted images, if some of them are to be shown."""
    record, found = post._record, post._findings
    call = "".join(f"    {name}={value},\n" for name, value in record.provenance.arguments.items())
    with canvas.detached():
        sections = {
            "Findings": _findings(post, found),
            "Graph": _graph(post) if record.n > 1 else [],
            "Checks": [markup.verdict(post), *(tag("p", line) for line in (CHECKED, *assumptions(record)))],
            "Latents": _latents(post, envs) if record.n else [],
            "The fit": [
                *(tag("div", line) for line in outline(record)),
                tag("pre", f"pyro_crl.infer(\n    envs,\n{call})"),
                table(["software", "version"], record.provenance.software.items()),
                _picture(training.training(post), "The held-out loss in each stage of the fit."),
            ],
        }
    body = "".join(f"<h2>{title}</h2>\n{''.join(parts)}\n" for title, parts in sections.items() if parts)
    return framed(f"<h1>What the experiments did</h1>{tag('p', outline(record)[0])}{body}")


def _findings(post: BasePosterior, found: Findings) -> list[str]:
    def listed(experiments: list[int]) -> str:
        return some([str(post.environments[e]) for e in experiments])

    groups = [_latent(post, found, j) for j in range(len(post.latent_names))]
    if found.direct:
        each = [f"{post.environments[e]} → {found.changes([e], 1)}" for e in found.direct]
        groups.append(
            tag("dt", f"Changed single columns, and no latent ({len(each)})") + tag("dd", some(each))
        )
    if found.idle:
        groups.append(
            tag("dt", f"Did nothing that can be seen ({len(found.idle)})") + tag("dd", listed(found.idle))
        )
    measure = (
        f"Beside a column is its effect: the {unit(post.counts)}, on average over the experiments listed. The surest "
        "come first. An experiment with few rows can have effects that are not seen."
    )
    of_columns = post._record.encoder is None
    parts = [
        tag("p", NAMING if post.latent_names else no_latent(post._record)),
        tag("p", measure, "aside") * of_columns,
    ]
    parts += [f"<dl>{''.join(groups)}</dl>", markup.headline(post, 0)]
    if failed := sum(finding.failed for finding in post.check().findings):
        parts.append(
            tag(
                "p",
                f"Failed checks in all: {failed}. Read Checks, below, before you use the latents or the graph.",
            )
        )
    if not of_columns:
        parts.append(_picture(images.changes(post), CHANGES))
    if found.certain.any():
        parts.append(
            _picture(
                heat_maps.effects(post), "The strongest experiments, on the columns that they change most."
            )
        )
    return [
        *parts,
        "<h3>Experiments</h3>",
        _experiments(post, found),
        tag("p", EXPERIMENTS + CHANGED * of_columns, "aside"),
        *_effects(post, found),
    ]


def _latent(post: BasePosterior, found: Findings, j: int) -> str:
    own, probs, shares = found.groups[j], post.target_probs[:, j], post._record.reliabilities
    experiments = [
        f"{post.environments[e]}" + f" (probability {rounded(probs[e])})" * bool(probs[e] < SURE) for e in own
    ]
    lines = [
        f"Experiments: {some(experiments) or 'none'}",
        *[f"Columns: {found.changes(own, GROUP_COLUMNS) or 'none surely changed'}"]
        * (post._record.encoder is None),
        *([] if shares is None else [f"A row reveals {shares[j]:.0%} of this latent's variance."]),
    ]
    doubt = ", tentative: no experiment surely targets it" * bool(probs.max() < SURE)
    return tag("dt", f"Latent {post.latent_names[j]}{doubt}") + "".join(tag("dd", line) for line in lines)


def _experiments(post: BasePosterior, found: Findings) -> str:
    probs, rows, record = post.target_probs, [], post._record
    for e in dict.fromkeys([*(e for own in found.groups for e in own), *found.direct, *found.idle]):
        hit = [j for j, own in enumerate(found.groups) if e in own]
        rows.append(
            (
                record.environments[e],
                " and ".join(str(record.latent_names[j]) for j in hit) or "none",
                rounded(probs[e, hit].min() if hit else 1 - probs[e].sum()),
                f"{len(record.latents[e]):,}",
                f"{record.perturbed[e].mean():.0%}",
                f"{np.count_nonzero(found.certain[e]):,}",
                found.changes([e]),
            )
        )
    header = ["experiment", "latent", "probability", "rows", "perturbed"]
    header += ["columns changed", "largest effects"] * (record.encoder is None)
    return table(header, (row[: len(header)] for row in rows), sortable=True)


def _effects(post: BasePosterior, found: Findings) -> list[str]:
    """Every experiment's largest come first, so that none is left out."""
    places = np.argwhere(found.certain)
    sizes = found.certain[*places.T]
    ranks = pd.Series(-sizes).groupby(places[:, 0]).rank(method="first").to_numpy()
    kept = np.argsort(ranks, kind="stable")[:MOST_EFFECTS]
    names = post.environments
    rows = [
        (names[e], found.columns[j], *(f"{x:+.2f}" for x in found.effects[:, e, j]))
        for e, j in places[kept[np.argsort(-sizes[kept])]].tolist()
    ]
    text = f"{len(places):,} effects have a 90% interval that excludes 0."
    text += f" These are the largest {len(kept):,}; post.effects() has all." * (len(kept) < len(places))
    header = ["experiment", "column", "effect", "low", "high"]
    return ["<h3>Effects</h3>", tag("p", text), table(header, rows, sortable=True)] if rows else []


def _graph(post: BasePosterior) -> list[str]:
    links = post.links()
    counts = ", ".join(
        f"{links.verdict.eq(name).sum()} {name}" for name in ("linked", "unlinked", "undecided")
    )
    caption = (
        "Linked pairs have bold arrows, undecided ones faint, and unlinked ones none. A number is an edge's "
        "probability, and “do:” names the experiments on a latent."
    )
    common = links[links.confounded > CONFOUNDED]
    pairs = some([f"{pair.first} and {pair.second}" for pair in common.itertuples()])
    return [
        tag("p", f"Pairs of latents: {counts}. " + NOTHING_LEARNED * learned_nothing(links)),
        *[tag("p", f"A hidden cause probably acts on both {pairs}.")] * len(common[:1]),
        markup.headline(post, 1),
        _picture(diagrams.graph(post), caption, "whole"),
        markup.links(post, sortable=True),
        tag("p", VERDICTS, "aside"),
        *_next(post),
        "<h3>Directions</h3>",
        markup.edges(post, sortable=True),
        _rivals(post),
    ]


def _next(post: BasePosterior) -> list[str]:
    if post._record.program.draws is None or not post.links().verdict.eq("undecided").any():
        return []
    best = post.suggest().iloc[0]
    return [tag("p", f"A further experiment on latent {best.latent} would tell most about the graph.")]


def _latents(post: BasePosterior, envs: Any) -> list[str]:
    parts = [_picture(spreads.latents(post), "Each latent in the control and in the strongest experiments.")]
    if envs is not None:
        parts.append(
            _picture(images.strips(post, envs), "Some of the fitted rows, from low to high in each latent.")
        )
    return parts if post._record.encoder else parts + _loadings(post)


def _loadings(post: BasePosterior) -> list[str]:
    loadings = post.loadings()
    shown = loadings.iloc[np.argsort(-loadings.abs().max(axis=1).to_numpy(), kind="stable")[:MOST_COLUMNS]]
    rows = [
        (name, *(f"{x:+z.2f}" for x in row)) for name, row in zip(shown.index, shown.to_numpy(), strict=True)
    ]
    text = "A loading is a column's change, in its standard deviations, when one latent rises by 1."
    text += f" These are the {len(shown):,} columns with the largest." * (len(shown) < len(loadings))
    return [
        "<h3>Loadings</h3>",
        tag("p", text),
        table(["column", *map(str, post.latent_names)], rows, sortable=True),
    ]


def _rivals(post: BasePosterior) -> str:
    count = min(int((post.graph_probs >= RIVAL).sum()), 6 if len(post.latent_names) < 10 else 2)
    if count < 2:
        return tag("p", f"No {'other ' * count}graph has a probability of {RIVAL} or more.")
    caption = (
        "The most probable graphs. Against the first, a further edge is orange and a missing one dotted."
    )
    return _picture(diagrams.graphs(post, count), caption)


def _picture(drawn: Axes | Figure, caption: str, kind: str = "wide") -> str:
    """Text stays text in the SVG, so the browser's fonts show any script. On a narrow page a wide one scrolls."""
    figure, svg = drawn.get_figure(root=True), io.BytesIO()
    assert figure is not None
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pyro_crl"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
    image = f'<img class="{kind}" src="{source}" alt="{escape(caption)}">'
    return f"<figure><div>{image}</div>{tag('figcaption', caption)}</figure>"
