"""The posterior as HTML tables. Everything that reaches a page is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest

from .._posterior.links import learned_nothing
from .._posterior.posterior import BasePosterior
from .._posterior.text import NO_EDGE, NOTHING_LEARNED, SHOWN, headlines, rounded, some, strongest

LONG = 30  # characters, beyond which a cell's text may wrap
PLAIN = "tex2jax_ignore mathjax_ignore"  # MathJax, which notebooks run, leaves such text alone


def tag(name: str, text: object, kind: str = "") -> str:
    """``kind`` is a class."""
    return f'<{name} class="{kind} {PLAIN}">{escape(str(text))}</{name}>'


def table(
    header: Sequence[str], rows: Iterable[Iterable[object]], sortable: bool = False, kinds: Iterable[str] = ()
) -> str:
    """``kinds`` are the rows' classes. Only the report has the script that sorts."""
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(
        f'<tr class="{kind}">{"".join(map(_cell, map(str, row)))}</tr>'
        for row, kind in zip_longest(rows, kinds, fillvalue="")
    )
    whole = f'<table class="{PLAIN}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scroll{" sortable" * sortable}">{whole}</div>'


def _cell(text: str) -> str:
    return f'<td class="long">{escape(text)}</td>' if len(text) > LONG else f"<td>{escape(text)}</td>"


def overview(post: BasePosterior) -> str:
    warning = tag("p", NOTHING_LEARNED) * learned_nothing(post.links())
    return f"<div>{verdict(post)}{warning}{links(post)}{latents(post)}{edges(post)}</div>"


def headline(post: BasePosterior, which: int) -> str:
    """The verdict on the targets, or else on the graph."""
    found = post.check()
    passed = found.targets_ok, found.graph_ok
    return tag("strong", headlines(*passed)[which], "passed" if passed[which] else "failed")


def verdict(post: BasePosterior) -> str:
    items = "".join(tag("li", finding) for finding in post.check().findings)
    return (
        "".join(f"<div>{headline(post, k)}</div>" for k in range(1 + bool(post.latent_names)))
        + f"<ul>{items}</ul>"
    )


def latents(post: BasePosterior) -> str:
    record, rows = post._record, []
    for name, probs, responses in zip(post.latent_names, post.target_probs.T, record.loadings.T, strict=True):
        hits = [
            f"{env} ({rounded(p)})" for env, p in zip(post.environments, probs, strict=True) if p >= SHOWN
        ]
        rows.append((name, some(hits) or "none", strongest(responses, record.columns.fitted)))
    header = [
        "latent",
        "targeted by (probability)",
        *["columns that respond most"] * (record.encoder is None),
    ]
    return table(header, (row[: len(header)] for row in rows))


def links(post: BasePosterior, sortable: bool = False) -> str:
    found = post.links().dropna(axis=1)
    rows = [
        (a, b, rounded(p), rounded(prior), verdict, *map(rounded, confounded))
        for a, b, p, prior, verdict, *confounded in found.itertuples(index=False)
    ]
    return table(list(found.columns), rows, sortable, found.verdict) * bool(rows)


def edges(post: BasePosterior, sortable: bool = False) -> str:
    rows = [
        (cause, effect, rounded(p)) for cause, effect, p in post.edges().itertuples(index=False) if p >= SHOWN
    ]
    if not rows:
        return tag("p", NO_EDGE)
    return table(["cause", "effect", "probability"], rows, sortable)
