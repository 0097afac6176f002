"""Taking the model's own law of the noise terms out of the latents' moments.

The guide's mechanisms come from conjugate regressions, which take the noise terms to be independent and standard. The
model may give them other means, scales or correlations, which would then count twice.
"""

from contextlib import suppress

import torch
from torch import Tensor
from torch.distributions import ComposeTransform
from torch.nn.functional import pad

from .laplace.expansion import Laplace
from .moments import Moments
from .space import weights_of
from .traces import single

DRAWS = 2000  # a budget. They have the law's exact moments if it knows those, so only a curved transform needs many


def to_plain_noise(peak: Laplace, scatter: Tensor, targets: Tensor, panel: Tensor) -> Tensor:
    """(E, n + 1, n + 1): the affine maps from the latents to those that standard noise terms would give.

    ``scatter`` and ``targets`` are of all E environments. Those beyond the ``panel`` take the sites of its first.
    """
    mean, root = (each.to(scatter) for each in _noise_moments(peak, targets, panel))
    own_mean, covariance = (each[0] for each in Moments(scatter[None], scatter.new_zeros(1)).gaussians())
    eye, targeted = torch.eye(peak.saturated.layout.n).to(scatter), targets[..., None]
    spreads = (covariance.diagonal(dim1=1, dim2=2) / root.square().sum(2)).sqrt()
    scales = spreads[..., None].where(targeted & (spreads[..., None] > 0), 1)
    linear = eye - weights_of(peak.values) * ~targeted
    to_noise = torch.cat([linear, (scales * mean - own_mean) * targeted], 2) / scales
    plain = torch.linalg.solve_triangular(root, to_noise - pad(mean, (len(eye), 0)), upper=False)
    change = torch.linalg.solve(linear, scales * (plain - to_noise))
    return pad(change, (0, 0, 0, 1)) + torch.eye(len(eye) + 1).to(scatter)


def _noise_moments(peak: Laplace, targets: Tensor, panel: Tensor) -> tuple[Tensor, Tensor]:
    """The (E, n, 1) means, and the Cholesky factors of the covariances, without the drift."""
    model, places = peak.saturated.model, panel.new_zeros(len(targets))
    places[panel] = torch.arange(len(panel), device=panel.device)
    sites = peak.saturated.space.of_environments(single(peak.values), places)
    sites["drift"] = 0 * sites["drift"]
    law = model._independent(sites)
    draws = law.expand((len(targets), DRAWS)).sample()
    with suppress(NotImplementedError):
        centred, known = draws - draws.mean(1, keepdim=True), law.mean + law.variance
        white = torch.linalg.solve_triangular(_root(centred), centred.mT, upper=False).mT
        draws = (law.mean + white * law.variance.sqrt()).where(known.isfinite(), draws)
    with model._on_device():
        noise = ComposeTransform(model.noise_transforms(sites, targets[:, None]))(draws)
    mean = noise.mean(1, keepdim=True)
    return mean.mT, _root(noise - mean)


def _root(centred: Tensor) -> Tensor:
    return torch.linalg.cholesky(centred.mT @ centred / centred.shape[1])
