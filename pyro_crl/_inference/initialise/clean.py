"""Two things that a maximum-likelihood flow would chase: wild rows, and the ties of rounded or clipped columns."""

from dataclasses import replace

import torch
from torch import Tensor

from ..rows import Rows
from .axes import principal_axes
from .heaps import Clipping

# A threshold, in widths of a column's bulk. Both are wide, as the model has outliers for milder cases.
FENCE = 20.0
MOST_DISTANCE = 40.0  # likewise, of a row from the others, in standard deviations


def tame(rows: Rows, n: int) -> Tensor:
    """A mask of the rows that are not absurdly far from the rest, in one column or across columns."""
    parts = [x.T for x in rows.by_environment(rows.values.T)]
    low = torch.stack([x.topk(1 + len(x) // 20, 0, largest=False).values[-1] for x in parts]).amin(0)
    high = torch.stack([x.topk(1 + len(x) // 20, 0).values[-1] for x in parts]).amax(0)
    margin = torch.where(high > low, FENCE * (high - low), torch.inf)
    kept = ((rows.values > low - margin) & (rows.values < high + margin)).all(1)

    # Each row's distance from the others, along the main axes, with all environments weighted alike.
    inside = rows[kept]
    weight = 1 / (len(inside.sizes) * inside.sizes[inside.environment].to(rows.values))
    x = inside.values  # a copy, and a large one
    x.sub_(weight @ x).mul_(weight.sqrt()[:, None])
    x /= x.norm(dim=0).clamp(min=torch.finfo(x.dtype).tiny)
    variances, axes = principal_axes(x)
    squared = (x @ axes[:, -2 * n :]).square_() @ variances[-2 * n :].clamp(min=1e-10).reciprocal() / weight
    return kept.masked_scatter(kept, squared < MOST_DISTANCE**2 * (1 - weight * squared))


def excesses(rows: Rows, clipping: Clipping) -> Tensor:
    """How far each clipped value lay beyond its limit: a draw from an exponential tail that continues the density."""
    values = torch.zeros_like(rows.values)
    for side, limits in zip((-1, 1), clipping.limits, strict=True):
        for j in limits.isfinite().nonzero()[:, 0].tolist():
            inside = -clipping.beyond(rows, j)[int(side > 0)]
            clipped, depths = inside <= 0, inside[inside > 0].sort().values
            count = min(int(clipped.sum()), len(depths)) // 2
            scale = depths[count] * clipped.sum() / (count + 1)
            values[:, j] += side * clipped * scale * torch.empty_like(inside).exponential_()
    return values


def dequantised(rows: Rows) -> Rows:
    """Spread each value of a column with many ties evenly over the step of its grid."""
    values = rows.values.clone()
    for column in values.T:
        levels = column.unique()
        if 1 < len(levels) < len(column) / 2:
            column += (torch.rand_like(column) - 0.5) * levels.diff().median()
    return replace(rows, values=values)
