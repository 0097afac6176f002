"""Columns that stick at one value: in a whole environment, or at a limit of the instrument."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._model.censored import ROUNDING
from ..rows import Rows

# A threshold: a rounded column that saturates smoothly has two or three times the rows in its last step.
HEAP = 4
HEAP_VALUES = 1 << 22  # a budget of the search for heaps
CRITICAL_Z = 3.0  # standard errors of a count


@dataclass(frozen=True)
class Clipping:
    """The (2, d) limits of the readings, and the (c, d) effects of the covariates that the rows are less."""

    limits: Tensor
    effects: Tensor

    def beyond(self, rows: Rows, column: int) -> Tensor:
        """(2, N): how far each value lies beyond its own lower and upper limit. It is 0 for a clipped one."""
        added = 0 if rows.covariates is None else rows.covariates @ self.effects[:, column]
        x = rows.values[:, column] + added
        distances = (x - self.limits[:, column, None]) * x.new_tensor([[-1], [1]])
        return distances.masked_fill(distances > -ROUNDING * x.nan_to_num().abs().max(), 0)


def clamps_of(rows: Rows) -> Tensor:
    """(E, d): the value of each column that is constant in an environment, and NaN for the others."""
    parts = rows.by_environment(rows.values.T)
    ranges = ((x.nan_to_num(torch.inf).amin(1), x.nan_to_num(-torch.inf).amax(1)) for x in parts)
    return torch.stack([torch.where(low == high, low, torch.nan) for low, high in ranges])


def limits_of(rows: Rows) -> Tensor:
    """(2, d): each column's least and greatest value if rows heap up there, and otherwise ∓∞.

    A heap has over HEAP times the rows of the value beside it, beyond chance.
    """
    step = 1 + len(rows.values) // max(1000, HEAP_VALUES // rows.values.shape[1])
    x = rows.values[::step].where(clamps_of(rows).isnan()[rows.environment[::step]], torch.nan)
    limits = []
    for sign in (-1, 1):
        end = (sign * x).nan_to_num(-torch.inf).amax(0)
        beside = (sign * x).where(sign * x < end, -torch.inf).amax(0)
        heap, usual = ((sign * x == level).sum(0) for level in (end, beside))
        limits.append(
            sign * end.where(heap - HEAP * usual > CRITICAL_Z * (heap + HEAP**2 * usual).sqrt(), torch.inf)
        )
    return torch.stack(limits)
