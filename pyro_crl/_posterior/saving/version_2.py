"""From format 2 to format 3."""

from ..._model.graphs import MAX_FULL
from ..._model.layers import Spline
from .contents import Header, Tensors


def upgrade(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    """Format 2 had no pinned splines. What pinning takes from their log-slopes goes to their fixed part."""
    if "flow.whitening" in tensors and tensors["flow.spline.bends"].shape[-2] > MAX_FULL:
        free, pinned = (Spline(1, 1, 1, pinned=each).smoother.double() for each in (False, True))
        start = tensors["flow.spline.start"] + tensors["flow.spline.bends"].double() @ (free - pinned)
        tensors = tensors | {"flow.spline.start": start}
    return header | {"left_out": [], "encoder": None}, tensors
