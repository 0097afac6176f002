"""How far each latent's noise term is from what its mechanism implies."""

import torch
from torch import Tensor

CLIP = 4.0  # standard deviations from the median, which one normal value in 16,000 passes
RIDGE = 1e-6  # a tolerance, as a latent may be held still


def departures(noise: Tensor, latents: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """For (rows, n) values: each term's (n, 4) departure in its own law, and its (n, 2 n) dependence on others.

    The first are its mean, scale, skew and tails. The rest are its correlations, and those of its square, with the
    latents i for which ``others[i, j]`` holds, once those are made uncorrelated. Where the mechanism is right they are
    all independent and about N(0, 1 / rows), and half of their sum of squares is roughly what it loses in nats
    a row.
    """
    noise, latents = _clipped(noise), _clipped(latents)
    (mean, scale, unit), (_, _, causes) = _standardised(noise), _standardised(latents)
    shape = [mean, 2**0.5 * scale.log(), unit.pow(3).mean(0) / 6**0.5, (unit.pow(4).mean(0) - 3) / 24**0.5]
    dependence = [_standardised(x)[2].T @ causes / len(noise) * others.T for x in (unit, unit.square())]
    identity = torch.eye(len(others)).to(causes)
    among = torch.where(others.T[:, None] & others.T[..., None], causes.T @ causes / len(noise), identity)
    factor = torch.linalg.cholesky(among + RIDGE * identity)
    dependence = [
        torch.linalg.solve_triangular(factor, r[..., None], upper=False)[..., 0] for r in dependence
    ]
    return torch.stack(shape, 1), torch.cat(dependence, 1)


def _clipped(x: Tensor) -> Tensor:
    """A flow's tails are wild, and one row must not pass for a change."""
    low, middle, high = x.quantile(x.new_tensor([0.05, 0.5, 0.95]), dim=0)
    margin = CLIP * (high - low) / 3.29
    return x.clamp(middle - margin, middle + margin)


def _standardised(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean, scale = x.mean(0), x.std(0, correction=0).clamp(min=1e-6)
    return mean, scale, (x - mean) / scale
