"""How far the environments' means and covariances are from all that a graph could explain."""

import torch
from torch.nn.functional import pad

from ..initialise.noise.prior import NoiseTerms
from ..initialise.targets import noise_terms
from ..layout import Layout
from ..moments import Moments


@torch.no_grad()
def overdispersion(moments: Moments, layout: Layout) -> float:
    """How many times further than by chance the first flow's moments are from what every graph implies.

    An edge shows as a change of covariance between environments. Changes that no edge could make measure how
    much of that comes from the instruments, or from assumptions that fail.
    """
    maps = NoiseTerms.targeted(moments, layout, noise_terms(moments, layout, 1)).maps.double()
    mean, covariance = (x[0] for x in moments.gaussians())
    centre = maps @ pad(mean, (0, 0, 0, 1), value=1.0)
    spread = maps[..., :-1] @ covariance @ maps[..., :-1].mT
    environments, n = layout.targets.shape
    excess = spread.diagonal(dim1=-2, dim2=-1).sum(-1) + centre.square().sum((1, 2)) - n - spread.logdet()
    freedom = environments * n * (n + 3) / 2 - (n + int(layout.targets.sum())) * (n + 1)
    return max(1.0, (moments.scatter[0, :, -1, -1] @ excess).item() / max(freedom, n))
