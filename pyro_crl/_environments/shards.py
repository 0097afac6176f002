"""Passes over all rows, which a Dask cluster shares if the rows are a Dask array.

A shard holds a run of whole environments. A task takes its shard to a tuple of lists and of sums, and tuples are joined
by adding their items, in a fixed order. So the result does not depend on the workers, or on whether one dies.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from .matrices import Matrix, by_rows, is_lazy

Values: TypeAlias = Matrix | np.ndarray
Parts: TypeAlias = tuple[Any, ...]
Task: TypeAlias = Callable[[Sequence[Values]], Parts]


def sharded(matrices: Sequence[Matrix]) -> tuple[Matrix, ...]:
    """Gather each environment's rows on one worker, in shards of about the size of the array's own chunks."""
    if not all(is_lazy(x.whole) for x in matrices):
        return tuple(matrices)
    import dask

    runs: list[Sequence[Matrix]] = []
    for own in _sharing(matrices):
        same = matrices[own]
        # The chunks may be of columns, as those of a CSC matrix are.
        height = max(1, math.prod(same[0].whole.chunksize) // same[0].whole.shape[1])
        shards = (np.cumsum([len(x) for x in same]) - 1) // height
        runs += [[same[e] for e in np.flatnonzero(shards == shard).tolist()] for shard in np.unique(shards)]
    rows = [np.sort(np.concatenate([x.rows for x in run])) for run in runs]
    blocks = dask.persist(*(run[0].whole[own].rechunk(-1) for run, own in zip(runs, rows, strict=True)))
    return tuple(
        replace(x, whole=block, rows=own.searchsorted(x.rows))
        for run, own, block in zip(runs, rows, blocks, strict=True)
        for x in run
    )


def over_shards(tables: Sequence[Values], task: Callable[[slice], Task]) -> Parts:
    """``task`` is told a shard's environments, and gives what to do with their tables.

    Tables that were not sharded are passed over here, all at once.
    """
    matrices = [x for x in tables if isinstance(x, Matrix) and is_lazy(x.whole) and x.whole.npartitions == 1]
    if len(matrices) < len(tables):
        return task(slice(0, len(tables)))(tables)
    from dask import delayed

    parts = []
    for own in _sharing(matrices):
        bare = [replace(x, whole=None, obs=x.obs.iloc[:, :0]) for x in matrices[own]]
        (block,) = matrices[own.start].whole.to_delayed().flat
        parts.append(delayed(partial(_on_block, task(own), bare))(block))
    while len(parts) > 1:  # in pairs, so that no machine holds every shard's sums
        parts = [*map(delayed(_added), parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
    return tuple(parts[0].compute())


def for_each(tables: Sequence[Values], work: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
    """``work`` of each environment's table, and of its item in each of the ``arguments``."""
    return list(over_shards(tables, lambda own: partial(_listed, work, [x[own] for x in arguments]))[0])


def _sharing(matrices: Sequence[Matrix]) -> Iterator[slice]:
    """The runs that are rows of one array."""
    for _, run in groupby(range(len(matrices)), lambda e: id(matrices[e].whole)):
        places = list(run)
        yield slice(places[0], places[-1] + 1)


def _on_block(task: Task, bare: list[Matrix], block: Any) -> Parts:
    return task([replace(x, whole=by_rows(block)) for x in bare])


def _listed(work: Callable[..., Any], arguments: list[Sequence[Any]], tables: Sequence[Values]) -> Parts:
    return ([work(*each) for each in zip(tables, *arguments, strict=True)],)


def _added(first: Parts, second: Parts) -> Parts:
    return tuple(a + b for a, b in zip(first, second, strict=True))
