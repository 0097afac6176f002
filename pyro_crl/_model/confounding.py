"""Hidden common causes: a correlation between the noise terms of two latents.

An intervention on either latent cuts it from that cause as from all others, and leaves the mean and variance of
the other's noise as they were. An edge differs from this, as it lasts under an intervention on its cause.
"""

import torch
from torch import Tensor

from .scale_mixtures import OFF, ScaleMixture
from .sites import PriorHook, sample

# The prior scale of a correlation's Fisher transform. Most pairs have no common cause.
CONFOUNDING_SCALES = {OFF: 0.9, 0.5: 0.1}
LEAST_EIGENVALUE = 0.002  # of the matrix of the correlations, which are shrunk alike if they are at odds


def sample_confounding(prior: PriorHook, like: Tensor) -> Tensor:
    """One value for each pair i < j of as many latents as ``like`` has, in the order of ``triu_indices``."""
    scales, shares = (
        torch.stack([like.new_full((), x) for x in each])
        for each in (CONFOUNDING_SCALES, CONFOUNDING_SCALES.values())
    )
    pairs = len(like) * (len(like) - 1) // 2
    return sample(prior, "confounding", ScaleMixture(scales.expand(pairs, -1), shares), 1)


def by_pair(confounding: Tensor, n: int) -> Tensor:
    """The site's values as symmetric (..., n, n) matrices, with 0 on the diagonal."""
    upper = torch.ones(n, n, dtype=torch.bool, device=confounding.device).triu(1)
    places = (upper.flatten().cumsum(0) - 1).clamp(min=0)
    values = confounding.index_select(-1, places).unflatten(-1, (n, n)) * upper
    return values + values.mT


def correlations(confounding: Tensor, targeted: Tensor) -> Tensor:
    """(..., n, n), of the noise terms, in an environment with these (..., n) targets."""
    n = targeted.shape[-1]
    values = by_pair(confounding.tanh(), n)
    excess = -_least_eigenvalue(values.detach().nan_to_num()) / (1 - LEAST_EIGENVALUE)
    uncut = ~targeted[..., None] & ~targeted[..., None, :]
    return values / excess.clamp(min=1) * uncut + torch.eye(n, dtype=values.dtype, device=values.device)


def _least_eigenvalue(matrix: Tensor) -> Tensor:
    """(..., 1, 1), to within 0.001, for entries within ±1. A power iteration, as ``eigvalsh`` would wait for a GPU."""
    n, axes = matrix.shape[-1], (-2, -1)
    power = torch.eye(n, dtype=torch.float64, device=matrix.device) - matrix / n
    for exponent in 512, 128:  # neither leaves the range of float64
        power = torch.linalg.matrix_power(power, exponent)
        power = power / power.diagonal(0, *axes).sum(-1)[..., None, None]
    return (power * matrix).sum(axes, keepdim=True).to(matrix)
