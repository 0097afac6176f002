"""Principal axes, at a cost linear in the number of columns."""

import torch
from torch import Tensor

MOST_AXES = 128  # that are found of wide data; a budget, well above the most latents
RIDGE = 1e-3  # a tolerance: whitening must not blow up the axes that hold next to no variance


def principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues of xᵀx, rising, and their (d, k) vectors. Up to 256 columns, all of them."""
    if x.shape[1] <= 2 * MOST_AXES:
        return torch.linalg.eigh(x.T @ x)
    _, spreads, axes = torch.svd_lowrank(x, min(MOST_AXES, len(x)), niter=3)
    return spreads.square().flip(0), axes.flip(1)


def discriminants(means: Tensor, variances: Tensor, axes: Tensor, n: int) -> Tensor:
    """The (d, n) directions that best tell (E, d) means apart, then the main axes if there are too few."""
    whitening = axes / (variances + RIDGE).sqrt()
    shifts = torch.linalg.svd((means - means.mean(0)) @ whitening, full_matrices=False).Vh[: len(means) - 1]
    return torch.cat([whitening @ shifts.T, axes.flip(1)], 1)[:, :n]
