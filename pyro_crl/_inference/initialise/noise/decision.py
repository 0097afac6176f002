"""Whether the rows have measurement noise.

Likelihood can't say, as rows on a surface and rows around one have densities in different dimensions. But what
a reduction misses of a surface is alike for neighbouring rows, and noise is not.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...._model.reduction import Autoencoder, Reduction
from ...rows import Rows
from ..axes import principal_axes
from ..heaps import clamps_of
from ..reduce import within_variances

AXES = 64  # a budget: principal axes that hold nearly all of a surface, however it curves
SHARE_BEYOND = 0.02  # a threshold: the share of the variance outside them from which it is noise
SAMPLE_ROWS = 4096  # over all environments; a budget
PROBES = 1000  # rows that are compared with their neighbours; a budget
MOST_ROWS = 50_000  # among which those are sought; a budget
# A threshold: how much neighbours' residuals must differ, as a share of what independent ones would.
LEAST_ROUGHNESS = 0.6
# The share of the columns' variance under which noise is ignored: under 5% of their spread.
NOISE_TOLERANCE = 0.002
CRITICAL_Z = 4.0  # standard errors of a correlation; high, as all columns are tested


def has_noise(rows: Rows, n: int, reduction: Callable[[], Reduction]) -> bool:
    """``reduction`` is called only if no cheaper sign decides."""
    d = rows.values.shape[1]
    if d == n:
        return False
    x = rows.sample(SAMPLE_ROWS)
    x = (x - x.mean((0, 1))) / x.std((0, 1)).clamp(min=torch.finfo(x.dtype).tiny)
    if clamps_of(rows).isfinite().any() or (
        _fills_many_directions(x) if d > AXES else _has_an_idle_column(x, rows)
    ):
        return True
    return isinstance(found := reduction(), Autoencoder) and _has_rough_residuals(found, rows)


def _fills_many_directions(x: Tensor) -> bool:
    return bool(principal_axes(x.flatten(0, 1))[0][-AXES:].sum() < (1 - SHARE_BEYOND) * x.square().sum())


def _has_an_idle_column(x: Tensor, rows: Rows) -> bool:
    """Whether a column of (E, rows, d) values follows neither the environment nor any other column.

    A reduction would spend a coordinate on it, and could hide the latent that it displaces.
    """
    chance = CRITICAL_Z * (1 / x[..., 0].numel() + (1 / rows.sizes).mean() / len(x)).sqrt()
    related = x.flatten(0, 1).T.corrcoef().fill_diagonal_(0).abs().amax(0)
    moved = x.mean(1).std(0, correction=0).maximum(x.std(1).std(0, correction=0)) / len(x) ** 0.5
    return bool((related.maximum(moved) < chance).any())


def _has_rough_residuals(reduction: Reduction, rows: Rows) -> bool:
    standard = reduction.standardise(rows.values)
    spread = within_variances(standard, rows).sqrt()
    standard = standard[torch.randperm(len(standard), device=standard.device)[:MOST_ROWS]]
    codes = reduction.encode(standard)
    white = codes @ torch.linalg.cholesky(codes.T.cov().reshape(codes.shape[1], -1)).inverse().T
    # The first neighbour is the row itself.
    pairs = torch.cat(
        [torch.cdist(part, white).topk(2, largest=False).indices for part in white[:PROBES].split(100)]
    )
    own, neighbour = ((reduction.decode(codes[pairs]) - standard[pairs]) / spread).unbind(1)
    rough = (own - neighbour).square().mean(1).median() / 2
    return bool(rough > NOISE_TOLERANCE and rough > LEAST_ROUGHNESS * own.square().mean(1).median())
