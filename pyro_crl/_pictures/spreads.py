"""Distributions and intervals, one to a line."""

import textwrap
from collections.abc import Hashable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from .._posterior.posterior import BasePosterior
from .._posterior.text import NO_EDGE, SHOWN, rounded
from .canvas import (
    BLUE,
    GREY,
    LINE,
    ORANGE,
    PLAIN,
    label,
    new_axes,
    new_figure,
    of_latents,
    panels,
    room,
    short,
)
from .selection import environments_shown

ACROSS = 5  # panels
BINS = 100
MOST_EDGES = 50


@of_latents
def latents(post: BasePosterior, *, figure: Figure | None = None) -> Figure:
    """A panel for each latent, with its distribution in each environment. Those that target it are starred.

    Of more than 40 environments, it shows a control and the strongest.
    """
    shown, names = environments_shown(post), short(post.latent_names)
    values, environments = [post._record.latents[e] for e in shown], [post.environments[e] for e in shown]
    targeted = post.target_probs[shown] > 0.5
    columns = min(len(names), ACROSS)
    height = -(-len(names) // columns) * (max(1.5, (LINE if len(values) > 8 else 0.35) * len(values)) + 0.8)
    figure = figure or new_figure(max(2.1 * columns, 5) + room(environments) + 0.3, height)
    for j, ax in enumerate(panels(figure, len(names), columns)):
        ranges = np.array([np.quantile(z[:, j], [0.005, 0.5, 0.995]) for z in values])
        for e, (z, (low, middle, high)) in enumerate(zip(values, ranges, strict=True)):
            counts, ends = np.histogram(z[:, j].clip(low, high), BINS, (low, high))
            shape = gaussian_filter1d(counts.astype(float), 0.2 * BINS / len(z) ** 0.2)
            shape *= 0.42 / shape.max()
            colour = ORANGE if targeted[e, j] else BLUE
            ax.fill_between(
                (ends[1:] + ends[:-1]) / 2, e - shape, e + shape, color=colour, alpha=0.6, linewidth=0
            )
            ax.plot(middle, e, "*" if targeted[e, j] else "|", color="black")
        ax.axvline(0, color=GREY, linewidth=0.5, zorder=0)
        ax.set_title(textwrap.fill(names[j], 22), size=10, **PLAIN)
        label(ax.yaxis, environments, size=9)
        ax.tick_params(labelleft=j % columns == 0)
        ax.set_ylim(len(values) - 0.4, -0.6)
    figure.supxlabel("value, in the latent's standard deviations (★ a target)", size=10)
    return figure


@of_latents
def influence(post: BasePosterior, env: Hashable = None, *, ax: Axes | None = None) -> Axes:
    """:meth:`Posterior.influence` and its 90% interval, for the 50 strongest edges of probability 0.05 or more."""
    table = post.influence(env)
    table = table[table.probability >= SHOWN].nlargest(MOST_EDGES, "mean")
    brief = dict(zip(post.latent_names, short(post.latent_names, 24), strict=True))
    names = [
        f"{brief[cause]} → {brief[effect]}" for cause, effect in zip(table.cause, table.effect, strict=True)
    ]
    ax = ax or new_axes(5 + 1.25 * room(names), 1.2 + 0.22 * max(len(table), 3))
    places = np.arange(len(table))
    ax.hlines(places, table.low, table.high, color=BLUE, linewidth=2)
    ax.plot(table["mean"], places, "o", color=BLUE, clip_on=False)
    ax.set_yticks(places, names, size=9, **PLAIN)
    ax.set(
        xlabel="causal influence, in nats, and its 90% interval",
        xlim=(0, None),
        ylim=(len(table) - 0.4, -0.6),
    )
    right = ax.secondary_yaxis("right")
    right.set_yticks(places, [rounded(p) for p in table.probability], size=9)
    right.set_ylabel("probability")
    if table.empty:
        ax.text(0.5, 0.5, NO_EDGE, ha="center", transform=ax.transAxes)
    return ax
