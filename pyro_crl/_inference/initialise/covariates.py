"""What covariates add to continuous columns."""

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from ..rows import Rows
from .heaps import limits_of

WINSORISED = 0.001  # the share of a column's values at each end, so that no lone value sways the regression
COLUMNS_AT_ONCE = 256  # bounds the memory of the regression
ROWS, VALUES, NEIGHBOURS, STEPS = 4000, 1 << 21, 8, 6  # budgets of the alignment
IMPUTATIONS = 10  # a budget: steps of stochastic EM for clipped values


def covariate_effects(rows: Rows, design: Tensor) -> Tensor:
    """(c, d), of the rows' (N, c) covariates.

    A covariate is independent of the latents within an environment, so least squares within environments finds them.
    Clipped values would flatten those slopes, so they are drawn from beyond their limits, as in the Tobit model.
    """
    (low, high), x, sizes = limits_of(rows), rows.values, rows.sizes.tolist()
    sides, effects = (x >= high).to(x) - (x <= low).to(x), _within(x.split(sizes), design.split(sizes))
    for _ in range(IMPUTATIONS if sides.any() else 0):
        parts = zip(*(each.split(sizes) for each in (x, design @ effects, rows.values, sides)), strict=True)
        x = torch.cat([_imputed(*part) for part in parts])
        effects = _within(x.split(sizes), design.split(sizes))
    return _aligned(x, design, effects)


def _imputed(x: Tensor, added: Tensor, given: Tensor, sides: Tensor) -> Tensor:
    """One environment's values, with new draws for the ``given`` ones that are clipped."""
    mean = added + (x - added).nanmean(0)
    scale = (x - mean).square().nanmean(0).sqrt().clamp(min=torch.finfo(x.dtype).tiny)
    shares = ndtr(sides * (mean - given) / scale) * torch.rand_like(x)
    return (mean - sides * scale * ndtri(shares)).where((sides != 0) & (shares > 0), given)


def _within(tables: tuple[Tensor, ...], designs: tuple[Tensor, ...]) -> Tensor:
    effects = []
    for parts in zip(*(x.split(COLUMNS_AT_ONCE, 1) for x in tables), strict=True):
        gram = moment = tables[0].new_zeros(())
        for x, design in zip(parts, designs, strict=True):
            seen = (~x.isnan()).to(x)
            x = x.clamp(*x.nanquantile(x.new_tensor([WINSORISED, 1 - WINSORISED]), 0))
            sums = seen.T @ design
            products = (seen.T @ (design[:, :, None] * design[:, None]).flatten(1)).unflatten(
                1, (-1, sums.shape[1])
            )
            gram = (
                gram + products - sums[:, :, None] * sums[:, None] / seen.sum(0).clamp(min=1)[:, None, None]
            )
            moment = moment + (x - x.nanmean(0)).nan_to_num().T @ design
        effects.append((torch.linalg.pinv(gram, rtol=1e-9, hermitian=True) @ moment[..., None])[..., 0])
    return torch.cat(effects).T.contiguous()


def _aligned(x: Tensor, design: Tensor, effects: Tensor) -> Tensor:
    """Improve the effects by regressing the differences of neighbouring rows on those of their covariates.

    Without noise the rows lie on a surface. The error of least squares would leave one sheet of it for each batch,
    which would pass for further latents.
    """
    whole = x.isfinite().all(1).nonzero()[:, 0]
    whole = whole[:: 1 + len(whole) // min(ROWS, VALUES // x.shape[1])]
    x, design = x[whole], design[whole]
    for _ in range(STEPS if len(x) > 2 * NEIGHBOURS else 0):
        rest = x - design @ effects
        standard = ((rest - rest.mean(0)) / rest.std(0)).nan_to_num().float()
        near = torch.cdist(standard, standard).topk(1 + NEIGHBOURS, largest=False).indices[:, 1:]
        inputs, outputs = ((each[near] - each[:, None]).flatten(0, 1) for each in (design, rest))
        effects = (
            effects + torch.linalg.pinv(inputs.T @ inputs, rtol=1e-9, hermitian=True) @ inputs.T @ outputs
        )
    return effects
