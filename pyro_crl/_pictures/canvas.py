"""What all plots share: colours, new figures, and names that stay text."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

# From the palette of Okabe and Ito, whose colours stay apart under colour blindness.
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#767676"
PALETTE = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
LONGEST = 40  # characters of a name
LETTER, LINE = 0.075, 0.2  # inches

Plot = TypeVar("Plot", bound=Callable[..., Any])
_detached = ContextVar("detached", default=False)


@contextmanager
def detached() -> Iterator[None]:
    """New figures are unknown to pyplot, so no window opens and no notebook shows them."""
    token = _detached.set(True)
    try:
        yield
    finally:
        _detached.reset(token)


def new_figure(width: float, height: float) -> Figure:
    if _detached.get():
        return Figure((width, height), layout="constrained")
    from matplotlib import pyplot  # picks a backend

    return pyplot.figure(figsize=(width, height), layout="constrained")


def new_axes(width: float, height: float) -> Axes:
    return new_figure(width, height).subplots()


def blank(text: str, ax: Axes | None = None, figure: Figure | None = None) -> Axes:
    """In place of a plot that has nothing to show."""
    ax = ax or (figure or new_figure(4, 0.6)).subplots()
    ax.set_axis_off()
    ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes)
    return ax


def of_latents(plot: Plot) -> Plot:
    """For a plot that needs some."""

    @wraps(plot)
    def drawn(post: Any, *args: Any, **given: Any) -> Any:
        if post.latent_names:
            return plot(post, *args, **given)
        ax = blank("No latent was found.", given.get("ax"), given.get("figure"))
        return ax if "ax" in signature(plot).parameters else ax.figure

    return cast(Plot, drawn)


def panels(figure: Figure, count: int, columns: int, **shared: Any) -> list[Axes]:
    grid = figure.subplots(-(-count // columns), columns, squeeze=False, **shared).ravel()
    for spare in grid[count:]:
        spare.remove()
    for ax in grid[:count]:
        ax.spines[["top", "right"]].set_visible(False)
    return list(grid[:count])


def short(names: Iterable[Hashable], longest: int = LONGEST) -> list[str]:
    """Long names lose the most central stretch that leaves them distinct. If there is none, they stay whole."""
    texts = [" ".join(str(name).split()) for name in names]
    for head in sorted(range(longest - 1), key=lambda head: abs(head - longest // 2)):
        cut = [
            text if len(text) <= longest else f"{text[:head]}…{text[head + 1 - longest :]}" for text in texts
        ]
        if len(set(cut)) == len(set(texts)):
            return cut
    return texts


def room(names: Iterable[Hashable]) -> float:
    """The inches that the longest takes."""
    return LETTER * max(map(len, short(names)), default=0)


def label(axis: Axis, names: list[Hashable], **style: Any) -> None:
    axis.set_ticks(np.arange(len(names)), short(names), **PLAIN, **style)
