"""Rows with missing values: stand-ins for the searches that need whole rows, and which rows a likelihood can take."""

from dataclasses import replace

import torch
from torch import Tensor

from ..effort import Stages
from ..request import Request
from ..rows import Rows
from ..training import Stage
from .axes import principal_axes
from .noise.decision import has_noise
from .reduce import fit_reduction

AXES, PASSES = 16, 12  # budgets of the filling
# Thresholds: complete rows that every environment needs, for those to stand for it.
LEAST_WHOLE, SHARE_WHOLE = 30, 0.3


def filled(rows: Rows) -> Rows:
    """Each missing value from the others in its row, along the main axes. No likelihood reads these."""
    missing = rows.values.isnan()
    if not missing.any():
        return rows
    mean = rows.values.nanmean(0)
    scale = (rows.values - mean).square().nanmean(0).sqrt().clamp(min=torch.finfo(mean.dtype).tiny)
    x, count = ((rows.values - mean) / scale).nan_to_num(), min(AXES, max(1, len(mean) // 3))
    for _ in range(PASSES):
        axes = principal_axes(x)[1][:, -count:]
        x = torch.where(missing, x @ axes @ axes.T, x)
    return replace(rows, values=torch.where(missing, mean + scale * x, rows.values))


def whole_rows(rows: Rows) -> Tensor | None:
    """A mask of those that lack no value; None if they are too few to speak for some environment."""
    whole = ~rows.values.isnan().any(1)
    counts = torch.stack([part.sum() for part in rows.by_environment(whole)])
    return (
        whole
        if (counts >= (SHARE_WHOLE * rows.sizes).clamp(min=LEAST_WHOLE).minimum(rows.sizes)).all()
        else None
    )


def with_gaps(request: Request, rows: Rows, kept: Tensor, n: int, base: Stage) -> tuple[bool, Tensor]:
    """Whether to model noise, and which of the ``kept`` rows to fit.

    Under noise a missing value drops out of its row's likelihood. Without noise only a whole row has a density.
    """
    whole = whole_rows(rows)
    if whole is None and request.noise is False:
        raise ValueError(
            "Without noise only rows that lack no value can be fitted, and some environment has too few. Leave out "
            "noise=False, or the columns that are often missing."
        )
    if whole is None or request.noise is True:
        return True, kept
    some = rows[whole & kept]
    probe = Stages.of(request.effort, some, n, base).probe
    noise = request.noise == "auto" and has_noise(some, n, lambda: fit_reduction(some, n, probe))
    return noise, kept if noise else whole & kept
