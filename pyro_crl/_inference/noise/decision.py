"""Whether the rows have measurement noise.

Likelihood can't say, as rows on a surface and rows around one have densities in different dimensions. But what
a reduction misses of a surface is alike for neighbouring rows, and noise is not.
"""

import torch
from torch import Tensor

from ..._model.reduction import Reduction
from ..axes import principal_axes
from ..reduce import fit_reduction, within_variances
from ..rows import Rows
from ..training import Stage
from .opening import clamps_of

AXES = 64  # principal axes that hold nearly all of a surface, however it curves
BEYOND = 0.02  # the share of variance that may lie outside them
PROBES = 1000
MOST_ROWS = 50_000
ROUGH = 0.6  # how much neighbours' residuals must differ, as a share of what independent ones would
FAINT = 0.002  # the share of the columns' variance under which noise is ignored
GROSS = 0.025  # likewise, for noise in one column alone


def has_noise(rows: Rows, n: int, stage: Stage) -> bool:
    if rows.values.shape[1] == n:
        return False
    if clamps_of(rows).isfinite().any() or _fills_many_directions(rows):
        return True
    return _has_rough_residuals(fit_reduction(rows, n, stage), rows)


def _fills_many_directions(rows: Rows) -> bool:
    if rows.values.shape[1] <= AXES:
        return False
    x = rows.batch(1 + 4096 // len(rows.sizes)).flatten(0, 1)
    x = (x - x.mean(0)) / x.std(0).clamp(min=torch.finfo(x.dtype).tiny)
    return bool(principal_axes(x)[0][-AXES:].sum() < (1 - BEYOND) * x.square().sum())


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
    rough, whole = (own - neighbour).square() / 2, own.square()

    def exceeds(rough: Tensor, whole: Tensor, least: float) -> bool:
        rough, whole = rough.median(0).values, whole.median(0).values
        return bool(((rough > least) & (rough > ROUGH * whole)).any())

    return exceeds(rough.mean(1), whole.mean(1), FAINT) or exceeds(rough, whole, GROSS)
