"""Tables as shaded cells."""

from collections.abc import Hashable
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes

from .._posterior.findings import unit
from .._posterior.posterior import BasePosterior
from .._posterior.text import rounded
from .canvas import LINE, blank, label, new_axes, of_latents, room
from .selection import MOST_ENVIRONMENTS, environments_shown

NUMBERED = 10  # columns, up to which each cell has its value written in it
MOST_COLUMNS = 40  # of the data, among the loadings


@of_latents
def edges(post: BasePosterior, *, ax: Axes | None = None) -> Axes:
    """The probability of each edge, with a row for each cause and a column for each effect."""
    probs = np.where(np.eye(len(post.latent_names), dtype=bool), np.nan, post.edge_probs)
    return _heat_map(
        ax, probs, {"cause": post.latent_names, "effect": post.latent_names}, "probability of the edge"
    )


@of_latents
def targets(post: BasePosterior, *, ax: Axes | None = None) -> Axes:
    """The probability that each environment intervenes on each latent. Of more than 40, it shows the strongest."""
    shown = environments_shown(post)
    names = {"environment": [post.environments[e] for e in shown], "latent": post.latent_names}
    return _heat_map(ax, post.target_probs[shown], names, "probability of being a target")


def effects(post: BasePosterior, *, ax: Axes | None = None) -> Axes:
    """:meth:`Posterior.effects` of up to 40 experiments, grouped by latent, on the columns that they change most."""
    post._need_columns("plot.effects", "To see what each experiment did, use plot.changes(post).")
    found = post._findings
    if not (shown := found.examples(MOST_ENVIRONMENTS)) or not found.certain.any():
        return blank("No experiment surely changed a column.", ax)
    groups = [own for own in ([e for e in group if e in shown] for group in found.groups) if own]
    direct = [j for e in shown if e in found.direct for j in found.strongest([e], 1)]
    share = max(1, (MOST_COLUMNS - min(len(direct), MOST_COLUMNS // 2)) // max(len(groups), 1))
    columns = list(dict.fromkeys([*(j for own in groups for j in found.strongest(own, share)), *direct]))[
        :MOST_COLUMNS
    ]
    names = {
        "experiment": [post.environments[e] for e in shown],
        "column": [found.columns[j] for j in columns],
    }
    return _heat_map(ax, found.effects[0][np.ix_(shown, columns)], names, unit(post.counts), signed=True)


@of_latents
def loadings(post: BasePosterior, *, ax: Axes | None = None) -> Axes:
    """:meth:`Posterior.loadings`. Of more than 40 columns, it shows those that respond most to each latent."""
    table = post.loadings()
    if len(table) > MOST_COLUMNS:
        best = np.argsort(-table.abs().to_numpy(), axis=0)[: MOST_COLUMNS // table.shape[1]]
        table = table.iloc[list(dict.fromkeys(best.T.ravel()))]
    names = {"column": list(table.index), "latent": post.latent_names}
    return _heat_map(ax, table.to_numpy(), names, "response, in standard deviations", signed=True)


def _heat_map(
    ax: Axes | None, values: np.ndarray, names: dict[str, list[Hashable]], meaning: str, signed: bool = False
) -> Axes:
    (down, rows), (across, columns) = names.items()
    numbered, slanted = len(columns) <= NUMBERED, room(columns) > (0.5 if len(columns) <= NUMBERED else LINE)
    width, height = (0.55 if numbered else 0.25) * len(columns), (0.3 if numbered else LINE) * len(rows)
    ax = ax or new_axes(
        max(width, 1.6) + room(rows) + 1.7, max(height, 2.2) + 0.75 * slanted * room(columns) + 0.8
    )
    top = np.abs(values).max() if signed else 1
    image = ax.imshow(values, "RdBu_r" if signed else "Blues", aspect="auto", vmin=-top * signed, vmax=top)
    ax.figure.colorbar(image, ax=ax, label=fill(meaning, 26), aspect=max(20, len(rows)))
    label(ax.yaxis, rows, size=9)
    label(
        ax.xaxis,
        columns,
        size=9,
        rotation=45 * slanted,
        ha="right" if slanted else "center",
        rotation_mode="anchor",
    )
    ax.set(ylabel=down, xlabel=across)
    for i, j in np.argwhere(np.isfinite(values) & numbered):
        colour = "white" if abs(values[i, j]) > 0.6 * top else "black"
        text = f"{values[i, j]:z.2f}" if signed else rounded(values[i, j])
        ax.text(j, i, text, ha="center", va="center", size=8, color=colour)
    return ax
