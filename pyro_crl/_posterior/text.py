"""How the summary, the report and the plots word what they all show."""

import textwrap
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from .._environments.tables import listing

WIDTH = 100  # characters a line
SHOWN = 0.05  # the least probability of an edge, a target or a rival graph that is worth showing
TOP = 3  # columns named for each latent
NO_EDGE = f"No edge has a probability of {SHOWN} or more."
NOTHING_LEARNED = (
    "The data say next to nothing about the graph: the probabilities below are close to the prior."
)
MOST_NAMES = 40  # in one line
PAPER = "von Kügelgen et al. (2023)"


def wrap(line: str) -> str:
    return textwrap.fill(line, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def rounded(p: float) -> str:
    return ">0.99" if p > 0.99 else "<0.01" if p < 0.01 else f"{p:.2f}"


def describe(graph: np.ndarray, names: Sequence[Hashable]) -> str:
    return ", ".join(f"{names[i]} -> {names[j]}" for i, j in np.argwhere(graph)) or "no edges"


def headlines(targets_ok: bool, graph_ok: bool, has_graph: bool = True) -> list[str]:
    targets = "Targets: no check failed." if targets_ok else "Targets: a check failed, so don't trust them."
    graph = (
        "Graph: no check failed." if graph_ok else "Graph: a check failed, so don't trust its probabilities."
    )
    return [targets, graph][: 1 + has_graph]


def named(kind: str, names: Iterable[Hashable]) -> str:
    """Such as "latent 'a'" or "latents 'a', 'b'"; empty without names."""
    names = list(names)
    return f"{kind}{'s' * (len(names) > 1)} {listing(names)}" if names else ""


def strongest(loadings: np.ndarray, columns: Sequence[Hashable]) -> str:
    """The columns that respond most, for one latent's (d,) loadings."""
    return ", ".join(f"{columns[j]} ({loadings[j]:+.2f})" for j in np.argsort(-abs(loadings))[:TOP])


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMES]) + f" and {len(names) - MOST_NAMES:,} more" * (
        len(names) > MOST_NAMES
    )


def target_lines(
    environments: Sequence[Hashable], latents: Sequence[Hashable], candidates: np.ndarray, probs: np.ndarray
) -> list[str]:
    """A line for each set of latents, with the environments that may intervene on it, from their (E, T) candidates."""
    hits: dict[tuple[int, ...], dict[Hashable, float]] = {}
    for env, own, each in zip(environments, candidates, probs.tolist(), strict=True):
        for candidate, p in zip(own, each, strict=True):
            found = hits.setdefault(tuple(np.flatnonzero(candidate)), {})
            found[env] = found.get(env, 0) + p
    lines = ["Latents, and the environments that intervene on them (whose names they borrow)"]
    for members in sorted(hits, key=lambda members: (not members, len(members), members)):
        if shown := [
            f"{env}" + f" ({p:.2f})" * (p < 1 - SHOWN) for env, p in hits[members].items() if p >= SHOWN
        ]:
            lines.append(f"  {' and '.join(str(latents[i]) for i in members) or '(none)'}: {some(shown)}")
    return lines
