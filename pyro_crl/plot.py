"""Pictures of a posterior, in your own names.

Each function draws on the axes or the figure that it is given, or on a new one of a suitable size, and returns that.
None calls ``show``.
"""

from ._pictures.diagrams import graph, graphs
from ._pictures.heat_maps import edges, effects, loadings, targets
from ._pictures.images import changes, strips
from ._pictures.spreads import influence, latents
from ._pictures.training import training

__all__ = [
    "changes",
    "edges",
    "effects",
    "graph",
    "graphs",
    "influence",
    "latents",
    "loadings",
    "strips",
    "targets",
    "training",
]
