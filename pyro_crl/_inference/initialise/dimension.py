"""How many latents there are, from the dimension of the rows and the number of distinct targets."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..rows import Rows
from ..training import median
from .axes import principal_axes
from .reduce import PLANE_TOLERANCE

AXES = 40  # a budget: principal axes that are looked at
PATCHES = 200  # neighbourhoods whose spectra are pooled; a budget
MOST_ROWS = 100_000  # a budget of the search for neighbours
# A threshold: an environment with fewer has too few neighbourhoods to show a dimension of its own.
ENOUGH_ROWS = 1000
WIDE_PATCH = 8  # times the rows of a narrow patch, which doubles its width in three dimensions
# A threshold: the fall in log-variance, beyond chance, from the last axis of a surface to the next.
LEAST_GAP = 1.0
# A threshold: how much more it falls in a narrow patch. A thin solid looks less flat there, not more.
SHARPENING = 0.1
# A threshold: its fall, as a share of the winner's, from which a runner-up is reported.
RUNNER_UP_SHARE = 0.75
# A threshold: a patch's width, as a share of the whole, under which a surface can't be missed.
DENSE_WIDTH = 0.3
# A budget: directions beyond the experiments' that are taken for latents and not for noise.
MOST_UNTARGETED = 2


@dataclass(frozen=True)
class Count:
    """An estimate of n, and what else it might be.

    Attributes:
        floor: how far n may fall if the environments prove to have fewer distinct targets.
    """

    n: int
    floor: int
    runner_up: int | None = None

    def given_targets(self, distinct: int) -> Self:
        n = max(distinct, self.floor)
        return self if n == self.n or not distinct else type(self)(n, self.floor, self.n)


def count_latents(rows: Rows, experiments: int, least: int, room: int, noisy: bool = False) -> Count:
    """A first estimate, from ``least`` to ``room``. By default each experiment has a latent.

    If the rows are known to be ``noisy``, further directions are never taken for untargeted latents.
    """
    shuffle = torch.randperm(len(rows.values), device=rows.values.device)[:MOST_ROWS]
    x, environment = rows.values[shuffle], rows.environment[shuffle]
    x = (x - x.mean(0)) / x.std(0).clamp(min=torch.finfo(x.dtype).tiny)
    variances, axes = principal_axes(x / len(x) ** 0.5)
    rank = int((variances.cpu().cumsum(0) > PLANE_TOLERANCE * x.shape[1]).sum())
    x = x @ axes[:, -min(rank, AXES) :]
    falls = _surfaces(x)
    possible = [m for m in falls if least <= m <= room]
    surface, later = min(possible, default=None), possible[1:]  # later falls are its curvature

    # A solid can be too thin to tell from a surface. If there are experiments enough, the targets decide.
    spare = rank - (surface or rank)
    if rank <= min(experiments, room) and (
        spare < 2 or (rank == experiments and (rank < 4 or spare < rank / 2))
    ):
        # Thinness that an intervention undoes comes from a mechanism with little noise, and not from the mixing.
        parts = [x[environment == e] for e in environment.unique() if surface]
        alike = len({min(_surfaces(part), default=rank) for part in parts if len(part) >= ENOUGH_ROWS}) < 2
        return Count(rank, surface, surface) if surface and alike else Count(rank, rank)
    if surface:
        close = [m for m in later if m <= experiments and falls[m] > RUNNER_UP_SHARE * falls[surface]]
        return Count(surface, surface, close[0] if close else None)
    dense = (_patch_size(x) / len(x)) ** (1 / min(rank, experiments)) < DENSE_WIDTH
    if rank <= min(room, experiments + MOST_UNTARGETED) and dense and not noisy:
        return Count(max(rank, least), max(rank, least))
    return Count(max(least, min(experiments, rank, room)), least)


def _surfaces(x: Tensor) -> dict[int, float]:
    """Each dimension after which the spread of neighbouring rows clearly falls, and by how much."""
    size = _patch_size(x)
    narrow, wide = (_falls(_patches(x, k)) for k in (size, WIDE_PATCH * size))
    clear = narrow - _falls(torch.randn(PATCHES, size, x.shape[1]).to(x))
    found = ((clear > LEAST_GAP) & (narrow > wide + SHARPENING)).nonzero()[:, 0].tolist()
    return {m + 1: clear[m].item() for m in found}


def _patch_size(x: Tensor) -> int:
    return 2 * x.shape[1] + 6


def _patches(x: Tensor, size: int) -> Tensor:
    """The nearest rows to each of the first few."""
    return x[torch.cdist(x[:PATCHES], x).topk(min(size, len(x)), largest=False).indices]


def _falls(patches: Tensor) -> Tensor:
    """The median fall in log-variance from each of a patch's principal axes to the next."""
    spreads = torch.linalg.svdvals(patches - patches.mean(1, keepdim=True))
    return -2 * median(spreads.clamp(min=1e-15).log().diff(), 0)[0]
