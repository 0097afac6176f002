"""The posterior as HTML tables. Everything that reaches a page is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from .links import learned_nothing
from .text import NO_EDGE, NOTHING_LEARNED, SHOWN, headline, rounded, strongest

if TYPE_CHECKING:
    from .posterior import Posterior


def tag(name: str, text: object, kind: str = "") -> str:
    """``kind`` is a class. MathJax, which notebooks run, is told to leave the text alone."""
    return f'<{name} class="{kind} tex2jax_ignore mathjax_ignore">{escape(str(text))}</{name}>'


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    head = "".join(tag("th", name) for name in header)
    body = "".join(f"<tr>{''.join(tag('td', cell) for cell in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def overview(post: "Posterior") -> str:
    return f"<div>{verdict(post)}{links(post)}{latents(post)}{edges(post)}</div>"


def verdict(post: "Posterior") -> str:
    found = post.check()
    items = "".join(tag("li", finding) for finding in found.findings)
    return f"<p>{tag('strong', headline(found.ok), 'passed' if found.ok else 'failed')}</p><ul>{items}</ul>"


def latents(post: "Posterior") -> str:
    loadings, rows = post.loadings(), []
    for name, probs, responses in zip(
        post.latent_names, post.target_probs.T, loadings.to_numpy().T, strict=True
    ):
        hits = [
            f"{env} ({rounded(p)})" for env, p in zip(post.environments, probs, strict=True) if p >= SHOWN
        ]
        rows.append((name, ", ".join(hits) or "none", strongest(responses, list(loadings.index))))
    return table(["latent", "targeted by (probability)", "columns that respond most"], rows)


def links(post: "Posterior") -> str:
    found = post.links()
    rows = [
        (a, b, rounded(p), rounded(prior), verdict)
        for a, b, p, prior, verdict in found.itertuples(index=False)
    ]
    return tag("p", NOTHING_LEARNED) * learned_nothing(found) + table(list(found.columns), rows) * bool(rows)


def edges(post: "Posterior") -> str:
    rows = [
        (cause, effect, rounded(p)) for cause, effect, p in post.edges().itertuples(index=False) if p >= SHOWN
    ]
    if not rows:
        return tag("p", NO_EDGE)
    return table(["cause", "effect", "probability"], rows)
