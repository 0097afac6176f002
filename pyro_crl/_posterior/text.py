"""How the summary, the report and the plots word what they all show."""

import textwrap
from collections.abc import Hashable, Sequence

import numpy as np

WIDTH = 100
SHOWN = 0.05  # the least probability of an edge, a target or a rival graph that is worth showing
TOP = 3  # columns named for each latent
NO_EDGE = f"No edge has a probability of {SHOWN} or more."
NOTHING_LEARNED = (
    "The data say next to nothing about the graph: the probabilities below are close to the prior."
)
PAPER = "von Kügelgen et al. (2023)"


def wrap(line: str) -> str:
    return textwrap.fill(line, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def rounded(p: float) -> str:
    return ">0.99" if p > 0.99 else "<0.01" if p < 0.01 else f"{p:.2f}"


def describe(graph: np.ndarray, names: Sequence[Hashable]) -> str:
    return ", ".join(f"{names[i]} -> {names[j]}" for i, j in np.argwhere(graph)) or "no edges"


def headline(ok: bool) -> str:
    return "No check failed." if ok else "A check failed, so don't trust the probabilities."


def strongest(loadings: np.ndarray, columns: Sequence[Hashable]) -> str:
    """The columns that respond most, for one latent's (d,) loadings."""
    return ", ".join(f"{columns[j]} ({loadings[j]:+.2f})" for j in np.argsort(-abs(loadings))[:TOP])
