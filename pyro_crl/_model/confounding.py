"""Hidden common causes: a correlation between the noise terms of two latents.

An intervention on either latent cuts it from that cause as from all others, and leaves the other latent's law as it
was. An edge differs from this, as it lasts under an intervention on its cause.
"""

import torch
from torch import Tensor

from .scale_mixtures import OFF, ScaleMixture
from .sites import PriorHook, sample
from .transforms import Colouring

# The prior scale of a correlation's Fisher transform. Most pairs have no common cause.
CONFOUNDING_SCALES = {OFF: 0.9, 0.5: 0.1}


def sample_confounding(prior: PriorHook, like: Tensor) -> Tensor:
    """One value for each pair i < j of as many latents as ``like`` has, in the order of ``triu_indices``."""
    scales, shares = like.new_tensor(list(CONFOUNDING_SCALES.items())).T
    pairs = len(like) * (len(like) - 1) // 2
    return sample(prior, "confounding", ScaleMixture(scales.expand(pairs, -1), shares), 1)


def correlating(confounding: Tensor, targeted: Tensor) -> Colouring:
    """The map that gives independent noise terms those correlations, but for any of a target."""
    n = targeted.shape[-1]
    upper = torch.ones(n, n, dtype=torch.bool, device=targeted.device).triu(1)
    places = (upper.flatten().cumsum(0) - 1).clamp(min=0)
    correlations = confounding.tanh().index_select(-1, places).unflatten(-1, (n, n))
    correlations = correlations * (upper & ~targeted[..., None] & ~targeted[..., None, :])
    return Colouring.to_covariance(correlations + correlations.mT + torch.eye(n).to(correlations))
