"""Losses over steps."""

from collections import defaultdict
from itertools import cycle
from typing import cast

import numpy as np
from matplotlib.figure import Figure

from .._posterior.posterior import BasePosterior
from .canvas import PALETTE, PLAIN, blank, new_figure, panels

ACROSS = 3  # panels
DASHES = ("-", "--", "-.", ":")


def training(post: BasePosterior, *, figure: Figure | None = None) -> Figure:
    """A panel for each stage, with the held-out loss of each run: a start of the warm-up, or a mode in SVI.

    The runs are not in the order of ArviZ's chains. Stages have different losses, so compare lines only within a
    panel. A start far above the rest is cut off.
    """
    stages = defaultdict(list)
    for curve in post._record.curves:
        stages[curve.stage].append(curve)
    if not stages:
        return cast(Figure, blank("No stage of this fit was trained.", figure=figure).figure)
    columns = min(len(stages), ACROSS)
    figure = figure or new_figure(3.4 * columns, 2.6 * -(-len(stages) // columns))
    for ax, (name, curves) in zip(panels(figure, len(stages), columns), stages.items(), strict=True):
        for number, (curve, colour, dashes) in enumerate(zip(curves, cycle(PALETTE), cycle(DASHES)), 1):
            ax.plot(curve.steps, curve.losses, dashes, color=colour, label=str(number))
        later = np.concatenate([curve.losses[1:] for curve in curves])
        if len(later) > 2 * len(curves) and np.ptp(later):
            ax.set_ylim(
                later.min() - 0.05 * np.ptp(later), min(ax.get_ylim()[1], later.max() + 0.5 * np.ptp(later))
            )
        ax.set_title(name, size=10, **PLAIN)
        ax.set(xlabel="step", ylabel="held-out loss")
        if len(curves) > 1:
            ax.legend(title="run", ncols=2, fontsize=8, title_fontsize=8, frameon=False)
    return figure
