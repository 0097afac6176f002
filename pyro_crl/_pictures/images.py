"""Pictures of the rows themselves, for a fit whose rows a network has read."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._environments.arrays import as_stack
from .._environments.images import thumbnails
from .._environments.names import by_name, where
from .._environments.tables import is_annotated
from .._model.row_encoder import RowEncoder
from .._posterior.posterior import BasePosterior
from .canvas import BLUE, PLAIN, new_figure, of_latents, panels, short
from .selection import environments_shown

ACROSS, INCHES = 6, 1.6  # panels of changes in a row, and the side of each
STEPS = 9  # rows in a strip
NEAREST = 0.03  # the share of all rows, closest in one latent, among which a strip takes the most usual in the others


def changes(post: BasePosterior, *, figure: Figure | None = None) -> Figure:
    """Each experiment's mean image less the control's, all on one scale. Of more than 40, it shows the strongest.

    In colour images, grey is no change. Otherwise red is a rise and blue a fall, with any channels side by side. Rows
    that are no images, such as spectra, are drawn as lines. Without a control, the changes are from the mean of all.
    """
    record, means = post._record, _encoder(post).means
    shown = [e for e in environments_shown(post) if e not in record.controls]
    controls = list(record.controls) or list(range(len(means)))
    differences = means[shown] - np.average(means[controls], 0, [len(record.latents[e]) for e in controls])
    top, columns = float(np.nanmax(abs(differences), initial=0)) or 1.0, max(1, min(len(shown), ACROSS))
    rows = max(1, -(-len(shown) // columns))
    figure = figure or new_figure(INCHES * columns * _proportion(means), (INCHES + 0.3) * rows)
    names = short([post.environments[e] for e in shown], 20)
    for ax, name, difference in zip(panels(figure, len(shown), columns), names, differences, strict=True):
        _draw(ax, difference, -top, top, "RdBu_r")
        ax.set_title(name, size=9, **PLAIN)
    return figure


@of_latents
def strips(post: BasePosterior, envs: Any, *, figure: Figure | None = None) -> Figure:
    """For each latent, nine of your own images from its low values to its high ones, with the other latents usual.

    Args:
        post: a fit of images, or one with an ``encoder``.
        envs: the rows as they were passed to ``infer``, in the same order.
        figure: where to draw.
    """
    chosen = _along_each(np.concatenate(post._record.latents))
    rows = thumbnails(_rows_at(post, envs, chosen.ravel()))
    figure = figure or new_figure(0.8 * STEPS * _proportion(rows) + 1, 0.8 * len(chosen) + 0.4)
    axes, (low, high) = panels(figure, len(rows), STEPS), np.nanquantile(rows, [0.001, 0.999])
    for ax, row in zip(axes, rows, strict=True):
        _draw(ax, row, low, high, "gray")
    for ax, name in zip(axes[::STEPS], short(post.latent_names, 20), strict=True):
        ax.set_ylabel(name, rotation=0, ha="right", va="center", size=9, **PLAIN)
    for ax, title in ((axes[0], "low"), (axes[STEPS - 1], "high")):
        ax.set_title(title, size=9)
    return figure


def _rows_at(post: BasePosterior, envs: Any, places: np.ndarray) -> np.ndarray:
    """The user's rows at these places among those of all environments, joined."""
    record, columns = post._record, _encoder(post).columns

    def values(rows: Any, name: str, count: int) -> np.ndarray:
        if rows is None or len(found := as_stack(rows, name, columns, record.columns.layer).values) != count:
            raise ValueError(f"{name} was fitted with {count} rows. Pass the same rows as to infer().")
        return found

    if isinstance(envs, pd.DataFrame) or is_annotated(envs):
        return np.asarray(values(envs, "The table", len(record.order))[record.order.argsort()[places]])
    given, pairs = by_name(envs), zip(post.environments, record.latents, strict=True)
    joined = [row for name, z in pairs for row in values(given.get(name), where(name), len(z))]
    return np.stack([joined[place] for place in places])


def _along_each(latents: np.ndarray) -> np.ndarray:
    """(n, STEPS): the places of the rows in each strip."""
    offsets = (latents - np.median(latents, 0)) / latents.std(0)
    width = max(1, round(NEAREST * len(latents)))
    starts = np.linspace(0, len(latents) - width, STEPS).astype(int)
    chosen = []
    for j, order in enumerate(latents.argsort(0).T):
        candidates = order[starts[:, None] + np.arange(width)]
        others = np.delete(offsets[candidates], j, -1)
        chosen.append(candidates[np.arange(STEPS), np.square(others).sum(-1).argmin(1)])
    return np.array(chosen)


def _draw(ax: Axes, row: np.ndarray, low: float, high: float, colours: str) -> None:
    """``row`` is a thumbnail."""
    if row.ndim == 1:
        ax.plot(row, color=BLUE, lw=1)
        ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    elif len(row) == 3:
        ax.imshow(((row - low) / (high - low or 1)).clip(0, 1).transpose(1, 2, 0))
    else:
        ax.imshow(np.hstack(list(row)), colours, vmin=low, vmax=high)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)


def _proportion(rows: np.ndarray) -> float:
    """Of the width of a panel to its height, within bounds."""
    if rows.ndim == 2:
        return 1.3
    _, channels, height, width = rows.shape
    return float(np.clip((1 if channels == 3 else channels) * width / height, 0.7, 3))


def _encoder(post: BasePosterior) -> RowEncoder:
    if post._record.encoder is None:
        raise ValueError("This fit is of a table, and has no images. Use plot.effects or plot.loadings.")
    return post._record.encoder
