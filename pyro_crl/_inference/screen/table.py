"""The rows of all environments, made dense a few at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..._environments.counts import glanced
from ..._environments.matrices import parts
from ..._environments.records import Environments
from ..._environments.shards import Parts, Task, Values, for_each, over_shards
from ..._model.column_laws import ColumnLaw, law_of
from ..initialise.heaps import limits_of
from ..rows import Rows

VALUES_AT_ONCE = 1 << 18  # a budget: few enough to stay in a processor's cache
LEAST_ROWS, MOST_ROWS = 32, 1024  # of a block; budgets that keep it within the cache


@dataclass(frozen=True)
class Chunk:
    environment: int
    rows: slice  # among those of all environments
    x: Tensor
    known: Tensor


@dataclass(frozen=True)
class Table:
    """Columns are served less ``centre``, over ``scale``.

    Attributes:
        known: (N, c + 1), the covariates and the log sizes.
        replicates: (N,), the place of each row's among those of its environment. None if the user names none.
        limits: (2, d), at which continuous columns clip, in the user's units. None if none does.
    """

    values: Sequence[Values]
    known: Tensor
    replicates: Tensor | None
    centre: Tensor
    scale: Tensor
    limits: Tensor | None

    @classmethod
    def of(cls, data: Environments, device: torch.device) -> Self:
        """Counts stay as they are."""
        d = len(data.columns.fitted)
        centre, scale, limits = np.zeros(d), np.ones(d), None
        if not data.columns.counts:
            origin = np.nan_to_num(data.values[0][:1].astype(float))
            sums = np.sum(for_each(data.values, partial(_moments, origin)), 0)
            mean, square = sums[1:] / sums[0].clip(min=1)
            centre, scale = origin[0] + mean, np.sqrt(np.where(square > mean**2, square - mean**2, 1))
            limits = _limits(torch.as_tensor(glanced(data.values), device=device))
        known = torch.as_tensor(np.concatenate(data.known), dtype=torch.float32, device=device)
        places = data.replicates and [np.unique(each, return_inverse=True)[1] for each in data.replicates]
        replicates = torch.as_tensor(np.concatenate(places), device=device) if places else None
        shift, unit = (torch.as_tensor(x, device=device) for x in (centre, scale))
        return cls(data.values, known, replicates, shift, unit, limits)

    def law(self, counts: bool) -> ColumnLaw:
        return law_of(counts, None if self.limits is None else (self.limits - self.centre) / self.scale)

    def among(self, environments: Sequence[int]) -> Tensor:
        """(E,) booleans."""
        return torch.tensor([e in environments for e in range(len(self.values))], device=self.known.device)

    @cached_property
    def sizes(self) -> Tensor:
        return torch.tensor([len(x) for x in self.values], device=self.known.device)

    @cached_property
    def environment(self) -> Tensor:
        return torch.repeat_interleave(self.sizes)

    @cached_property
    def replicate(self) -> Tensor:
        """(N,): the place of each row's among all. Without replicates, each environment is one."""
        own = 0 if self.replicates is None else self.replicates
        return (self.environment * len(self.known) + own).unique(return_inverse=True)[1]

    @cached_property
    def _ends(self) -> list[int]:
        return [0, *self.sizes.cumsum(0).tolist()]

    def rows_of(self, environment: int) -> slice:
        return slice(*self._ends[environment : environment + 2])

    def by_environment(self, values: Tensor) -> Tensor:
        """Sum (N, ...) values."""
        return torch.stack([part.sum(0) for part in values.split(self.sizes.tolist())])

    def by_replicate(self, values: Tensor) -> Tensor:
        """Sum (N, ...) values."""
        parts = values[self.replicate.argsort(stable=True)].split(self.replicate.bincount().tolist())
        return torch.stack([part.sum(0) for part in parts])

    def passed(self, work: Callable[[slice, slice], Callable[["Table"], Parts]]) -> Parts:
        """A pass over all rows. ``work`` takes a shard's environments and rows to a function of its table."""

        def task(own: slice) -> Task:
            rows = slice(self._ends[own.start], self._ends[own.stop])
            replicates = None if self.replicates is None else self.replicates[rows].clone()
            part = replace(self, values=(), known=self.known[rows].clone(), replicates=replicates)
            return partial(_on_table, work(own, rows), part)

        return over_shards(self.values, task)

    def chunks(self) -> Iterator[Chunk]:
        most = min(MOST_ROWS, max(LEAST_ROWS, VALUES_AT_ONCE // len(self.centre)))
        for e in range(len(self.values)):
            ends = np.linspace(0, len(self.values[e]), 1 - -len(self.values[e]) // most).astype(int).tolist()
            for first, last in zip(ends, ends[1:], strict=False):
                yield self.chunk(e, first, last)

    def chunk(self, environment: int, first: int, last: int) -> Chunk:
        x = torch.as_tensor(self.values[environment][first:last], device=self.known.device)
        x = x if self._plain else (x - self.centre) / self.scale
        rows = slice(self._ends[environment] + first, self._ends[environment] + last)
        return Chunk(environment, rows, x.to(self.known), self.known[rows])

    @cached_property
    def _plain(self) -> bool:
        return bool((self.scale == 1).all() and not self.centre.any())


def _limits(sample: Tensor) -> Tensor | None:
    none = torch.zeros_like(sample[:, 0], dtype=torch.bool)
    limits = limits_of(Rows(sample, none.long(), none))
    return limits if limits.isfinite().any() else None


def _moments(origin: np.ndarray, values: Values) -> np.ndarray:
    """(3, d): the number of values, and the sums of their distances from the origin and of the squares of those."""
    moved = (values[rows] - origin for rows in parts(values))
    return np.asarray(np.sum([[(x == x).sum(0), np.nansum(x, 0), np.nansum(x * x, 0)] for x in moved], 0))


@torch.no_grad()
def _on_table(work: Callable[[Table], Parts], table: Table, values: Sequence[Values]) -> Parts:
    return work(replace(table, values=values))
