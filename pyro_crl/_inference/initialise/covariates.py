"""What covariates add to continuous columns."""

import torch
from torch import Tensor

from ..._environments.records import Environments

WILD = 0.001  # the share of a column's values, at each end, that is winsorised for the regression
COLUMNS_AT_ONCE = 256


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
            x = x.clamp(*x.nanquantile(x.new_tensor([WILD, 1 - WILD]), 0))
            sums = seen.T @ design
            products = (seen.T @ (design[:, :, None] * design[:, None]).flatten(1)).unflatten(
                1, (-1, sums.shape[1])
            )
            gram = (
                gram + products - sums[:, :, None] * sums[:, None] / seen.sum(0).clamp(min=1)[:, None, None]
            )
            moment = moment + (x - x.nanmean(0)).nan_to_num().T @ design
        effects.append((torch.linalg.pinv(gram, rtol=1e-9, hermitian=True) @ moment[..., None])[..., 0])
    found = torch.cat(effects).T.contiguous()
    return [x - design @ found for x, design in zip(tables, designs, strict=True)], found.cpu()
