"""Whether the environments can hold the latents that are asked of them."""

import zlib

import numpy as np
import pandas as pd

from .artefacts.copies import COPIED_ROWS, COPIED_SHARE, OVERRIDE, copies, refuse_copies
from .knowledge import Knowledge
from .matrices import Matrix, parts
from .names import where
from .read import MIN_ROWS, SPARE_ROWS
from .records import Environments
from .tables import bridged, glance, listing

# Relative to the largest singular value; some ten times the rounding of single precision.
RANK_TOLERANCE = 1e-6
GLANCED_COLUMNS = 100  # a budget: twice the most latents, so enough to show the rows' rank


def check_limits(
    data: Environments, knowledge: Knowledge, most: int, usual: int, allow_duplicates: bool = False
) -> int:
    """Refuse what the model does not cover. Return how many of the ``most`` latents the environments leave room for.

    Unless more are asked for, they need leave room for no more than the ``usual`` number.
    """
    columns = data.columns.fitted
    least = _least_latents(knowledge, most, " with counts, noise or curved mechanisms" * (most == usual))
    if len(columns) < least:
        raise ValueError(
            f"The columns that vary are [{listing(columns)}], and at least {least} are needed, one for each "
            "latent. Add columns, or ask for fewer latents."
        )
    _refuse_repeated(data)
    room = min(most, len(columns))
    if isinstance(data.values[0], Matrix):
        return room
    tables = [bridged(x[:]) for x in data.values]
    if not allow_duplicates:
        _refuse_copies(data, tables)
    if data.columns.counts:
        return room

    ranks = [_rank(glance(x)[:, :GLANCED_COLUMNS]) for x in tables]
    ranks = [rank if rank >= room else _rank(x) for rank, x in zip(ranks, tables, strict=True)]
    # The latents vary in every environment, so one that is flatter than the rest is not a sign of fewer.
    likely = knowledge.n_latents or max(least, min(room, usual, max(ranks), knowledge.experiments))
    if min(map(len, tables)) >= MIN_ROWS:  # or else the data are a screen
        refuse_few_rows(data, least)
    for name, x, rank in zip(data.names, tables, ranks, strict=True):
        if rank >= len(x) - SPARE_ROWS:  # its few rows could not show more
            continue
        room = min(room, rank)
        if rank < likely:
            stuck = [column for column, span in zip(columns, np.ptp(x, 0), strict=True) if not span]
            cause = f"constant: {listing(stuck)}" if stuck else f"linearly related: {listing(columns)}"
            raise ValueError(
                f"{where(name)} varies in fewer directions than the {likely} latents (columns that are {cause}). "
                "Add columns that vary there, leave out the environment, or pass a smaller n_latents."
            )
    return room


def check_arrays(data: Environments, knowledge: Knowledge, most: int, allow_duplicates: bool) -> int:
    """As :func:`check_limits`, for rows that a network reads. A copy of a training row would pass for an unseen one."""
    _least_latents(knowledge, most, " with images or an encoder")
    if not allow_duplicates:  # such rows have so many values that they are hardly ever equal by chance
        checksums = pd.Series([zlib.crc32(row.tobytes()) for x in data.values for row in x[:]])
        if len(found := np.flatnonzero(checksums.duplicated())) >= max(
            COPIED_ROWS, COPIED_SHARE * len(checksums)
        ):
            _refuse_shared_rows(data, checksums.to_numpy()[:, None], found)
    return most


def _least_latents(knowledge: Knowledge, most: int, reason: str) -> int:
    least = knowledge.n_latents or max(1, len(knowledge.names))
    if least > most:
        raise ValueError(
            f"{least} latents are asked for. Pass n_latents and targets for at most {most}{reason}."
        )
    return least


def refuse_few_rows(data: Environments, n: int) -> None:
    """Outside a screen, each environment needs rows enough for a covariance of the n latents."""
    least = n + SPARE_ROWS
    if small := [name for name, x in zip(data.names, data.values, strict=True) if len(x) < least]:
        raise ValueError(
            f"There may be {n} latents or more, for which an environment needs at least {least} rows, and there are "
            f"fewer in {listing(small)}. Leave those out, or pass a smaller n_latents."
        )


def _refuse_repeated(data: Environments) -> None:
    seen: dict[tuple[int, int], int] = {}
    for e, x in enumerate(data.values):
        first = seen.setdefault((len(x), hash(x[:SPARE_ROWS].tobytes())), e)
        if first != e and all(
            np.array_equal(x[rows], data.values[first][rows], equal_nan=True) for rows in parts(x)
        ):
            raise ValueError(
                f"Environments {data.names[first]!r} and {data.names[e]!r} hold the same rows. Pass each table once."
            )


def _refuse_copies(data: Environments, tables: list[np.ndarray]) -> None:
    for name, x in zip(data.names, tables, strict=True):
        refuse_copies(x, data.columns.fitted, where(name))
    if len(found := copies(joined := np.concatenate(tables))):
        _refuse_shared_rows(data, joined, found)


def _refuse_shared_rows(data: Environments, joined: np.ndarray, found: np.ndarray) -> None:
    """``found`` has the places of the copies among the ``joined`` rows."""
    environment = np.repeat(np.arange(len(data.names)), [len(x) for x in data.values])
    holders = np.unique(environment[(joined == joined[found[len(found) // 2]]).all(1)])
    raise ValueError(
        f"{len(found)} rows are copies of others, as in environments {listing(data.names[e] for e in holders)}. "
        "Each would count as new evidence. Keep each row once, in the environment where it was measured. "
        + OVERRIDE
    )


def _rank(x: np.ndarray) -> int:
    """The number of directions in which the rows vary, whatever their units and however wild a few are."""
    centred = x - x[np.argsort(x[:, 0])[len(x) // 2]]
    scale = np.quantile(np.abs(centred), 0.9, axis=0, method="lower")
    scaled = centred / np.where(scale > 0, scale, 1)
    scaled /= np.maximum(1, np.abs(scaled).max(1, keepdims=True))
    return int(np.linalg.matrix_rank(scaled, rtol=RANK_TOLERANCE))
