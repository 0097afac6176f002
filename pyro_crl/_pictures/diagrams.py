"""Graphs as dots and arrows."""

from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from .._model.graphs import paths
from .._posterior.links import CONFOUNDED, LINKED
from .._posterior.posterior import BasePosterior
from .._posterior.text import SHOWN, rounded
from .canvas import BLUE, GREY, ORANGE, PLAIN, new_axes, new_figure, of_latents, panels, room, short

BEND = 0.12  # keeps the two directions of an edge apart
NUMBERED = 10  # edges, up to which each has its probability written on it
LISTED = 3  # environments beside a latent
COMMON_CAUSE: dict[str, Any] = {"color": "black", "linewidth": 1.2, "linestyle": "--"}
# An edge of a rival graph, against the most probable one.
SHARED = {"color": BLUE, "linewidth": 1.2}
FURTHER = {"color": ORANGE, "linewidth": 2.5}
MISSING = {"color": GREY, "linewidth": 1, "linestyle": ":", "alpha": 0.6}


@of_latents
def graph(post: BasePosterior, *, ax: Axes | None = None) -> Axes:
    """The latents, the environments that target each, and each edge whose probability is at least 0.05.

    The edges of a ``linked`` pair are bold and blue, those of an ``undecided`` one faint and grey, and an ``unlinked``
    one has none. A likelier edge is thicker. A dashed arrow with two heads marks a probable hidden common cause.
    """
    names, probs, places = post.latent_names, post.edge_probs, _places(post)
    notes = [_experiments(post, j) for j in range(len(names))]
    margin = room([*names, *(line for note in notes for line in note.splitlines())]) + 0.3
    core, lines = _size(len(names)), max(note.count("\n") for note in notes) + 2
    ax = ax or new_axes(core + 2 * margin, max(_height(len(names), core), 0.1 * lines * len(names)) + 0.6)
    _nodes(ax, places, short(names), 2 * margin / core, 10, notes)
    links = post.links()
    unlinked = {frozenset(pair) for pair in links.query("verdict == 'unlinked'").to_numpy()[:, :2]}
    shown = np.argwhere((probs >= SHOWN) & [[{a, b} not in unlinked for b in names] for a in names])
    linked = probs + probs.T >= LINKED
    numbered = linked | (len(shown) <= NUMBERED)
    for i, j in shown:
        _arrow(ax, places[i], places[j], **_style(probs[i, j], linked[i, j]))
        if numbered[i, j] and numbered[*shown.T].sum() <= 2 * NUMBERED:
            _write_on(ax, places[i], places[j], rounded(probs[i, j]))
    confounded = links[links.confounded > CONFOUNDED]
    for pair in confounded.itertuples():
        start, end = (places[names.index(name)] for name in (pair.first, pair.second))
        _arrow(ax, start, end, arrowstyle="<|-|>", connectionstyle=f"arc3,rad={3 * BEND}", **COMMON_CAUSE)
    legend = {"linked": _style(1, True), "undecided": _style(0.3, False)} if len(shown) else {}
    legend |= {"hidden common cause": COMMON_CAUSE} if len(confounded) else {}
    if legend:
        samples = [Line2D([], [], label=name, **style) for name, style in legend.items()]
        ax.legend(
            handles=samples, ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize=9
        )
    return ax


@of_latents
def graphs(post: BasePosterior, count: int = 6, *, figure: Figure | None = None) -> Figure:
    """The ``count`` most probable graphs. Against the first, a further edge is orange and a missing one dotted."""
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"count={count!r} can't be used. Pass a whole number from 1 up.")
    shown, places, names = post.graphs[:count], _places(post), short(post.latent_names, 24)
    core, margin = 0.65 * _size(len(names)), 0.85 * room(names) + 0.2
    columns = min(len(shown), 3 if core + 2 * margin < 4.5 else 2)
    figure = figure or new_figure(
        columns * (core + 2 * margin), -(-len(shown) // columns) * (_height(len(names), core) + 0.5)
    )
    for ax, edges, p in zip(panels(figure, len(shown), columns), shown, post.graph_probs, strict=False):
        _nodes(ax, places, names, 2 * margin / core, 8)
        for i, j in np.argwhere(edges | shown[0]):
            style = MISSING if not edges[i, j] else SHARED if shown[0, i, j] else FURTHER
            _arrow(ax, places[i], places[j], **style)
        ax.set_title(f"probability {rounded(p)}", fontsize=10)
    return figure


def _size(n: int) -> float:
    return 2.4 + 0.2 * n


def _height(n: int, width: float) -> float:
    return width * (0.75 if n > 2 else 0.4)


def _places(post: BasePosterior) -> np.ndarray:
    """On a circle, so that no arrow crosses a dot; causes above effects, and left and right in turn."""
    rank = paths(post.map_graph).sum(0).argsort(kind="stable").argsort()
    height = np.linspace(1, -1, len(rank))[rank] * (len(rank) > 2)
    return np.column_stack([np.where(rank % 2, 1, -1) * np.sqrt(1 - (0.85 * height) ** 2), height])


def _experiments(post: BasePosterior, latent: int) -> str:
    probs, names = post.target_probs[:, latent], short(post.environments, 28)
    likely = [e for e in np.argsort(-probs.round(2), kind="stable") if probs[e] >= SHOWN]
    lines = [_experiment(names[e], probs[e]) for e in likely]
    if len(lines) > LISTED:
        lines[LISTED - 1 :] = [f"and {len(lines) - LISTED + 1} more"]
    return "\n".join(lines) or "no experiment"


def _experiment(name: str, p: float) -> str:
    return f"do: {name}" + (f" ({p:.2f})" if p < 1 - SHOWN else "")


def _nodes(
    ax: Axes, places: np.ndarray, names: list[str], margin: float, size: int, notes: list[str] | None = None
) -> None:
    ax.set(xlim=(-1 - margin, 1 + margin), ylim=(-1.35, 1.2))
    ax.set_axis_off()
    ax.scatter(
        places[:, 0],
        places[:, 1],
        s=1.4 * size**2,
        facecolor="white",
        edgecolor="black",
        linewidth=1.5,
        zorder=3,
    )
    for j, (name, (x, y)) in enumerate(zip(names, places, strict=True)):
        beside: dict[str, Any] = {"textcoords": "offset points", "ha": "left" if x > 0 else "right", **PLAIN}
        ax.annotate(name, (x, y), (np.sign(x) * size, 0), va="center", size=size, **beside)
        if notes:
            ax.annotate(notes[j], (x, y), (np.sign(x) * size, -7), va="top", size=8, color=ORANGE, **beside)


def _style(p: float, linked: bool) -> dict[str, Any]:
    return {
        "color": BLUE if linked else GREY,
        "linewidth": 0.5 + 2.5 * p,
        "alpha": 1 if linked else 0.35,
        "zorder": 1 + linked,
    }


def _arrow(ax: Axes, start: np.ndarray, end: np.ndarray, **style: Any) -> None:
    shape: dict[str, Any] = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={BEND}", "mutation_scale": 13}
    ax.add_patch(FancyArrowPatch(tuple(start), tuple(end), shrinkA=8, shrinkB=8, **shape | style))


def _write_on(ax: Axes, start: np.ndarray, end: np.ndarray, text: str) -> None:
    """Short of the middle, where arrows tend to cross."""
    along, t = end - start, 0.38
    x, y = start + t * along + 2 * t * (1 - t) * BEND * np.array([along[1], -along[0]])
    ax.text(
        x,
        y,
        text,
        size=8,
        ha="center",
        va="center",
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
    )
