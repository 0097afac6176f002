"""What covariates add to continuous columns."""

import torch
from torch import Tensor

from ..._environments.records import Environments

WINSORISED = 0.001  # the share of a column's values at each end, so that no lone value sways the regression
COLUMNS_AT_ONCE = 256  # bounds the memory of the regression
ROWS, VALUES, NEIGHBOURS, STEPS = 4000, 1 << 21, 8, 6  # budgets of the alignment


def adjusted(data: Environments, device: torch.device) -> tuple[list[Tensor], Tensor | None]:
    """Each environment's rows without the covariates' (c, d) effects, and those effects on the CPU.

    A covariate is independent of the latents within an environment, so least squares within environments finds them.
    """
    tables = [torch.as_tensor(x[:], dtype=torch.float64, device=device) for x in data.values]
    if not data.columns.covariates:
        return tables, None
    designs = [torch.as_tensor(known[:, :-1], device=device) for known in data.known]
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
    found = _aligned(torch.cat(tables), torch.cat(designs), torch.cat(effects).T.contiguous())
    return [x - design @ found for x, design in zip(tables, designs, strict=True)], found.cpu()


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
