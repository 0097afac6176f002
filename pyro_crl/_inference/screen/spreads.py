"""Experiments that change how the factors vary, and hardly shift their mean.

An intervention on a latent whose total effects on the factors are a changes their covariance by a bᵀ + b aᵀ, for some
b. So the change gives the latent's line, as a shift of the mean would, and the search for targets can take either.
"""

from dataclasses import dataclass
from typing import Self

import torch
from scipy.stats import chi2
from torch import Tensor

PRIOR_ROWS = 2  # for each factor: the weight of no change, as the prior of an experiment's covariance
CONTROL_ROWS = 2000  # a budget
SIGNIFICANCE = 0.01  # a threshold: a change that chance gives more often never takes the place of a shift


@dataclass(frozen=True)
class Spreads:
    """Of E environments, in k coordinates in which the controls have the covariance I.

    Attributes:
        sizes: (E,), each change's squared length in its errors. Chance alone keeps it under about k.
        axes: (E, 2, k), the unit vectors along a and b. One covariance does not say which is which.
    """

    sizes: Tensor
    axes: Tensor

    @classmethod
    def of(cls, rows: Tensor, environment: Tensor, doubts: Tensor, controls: Tensor) -> Self:
        """From (N, k) contrasts of rows, their environments in rising order, and (E,) booleans for the controls.

        ``doubts`` is (E, k, k), the mean posterior covariance of a row. With it, shallow counts change no covariance.
        """
        k, counts = rows.shape[1], environment.bincount(minlength=len(controls))
        usual, weight = counts * controls / (counts * controls).sum(), counts + PRIOR_ROWS * k
        squares = torch.stack([x.T @ x for x in rows.split(counts.tolist())])
        moments = squares / counts.clamp(min=1)[:, None, None] + doubts
        control = torch.tensordot(usual, moments, 1)
        changes = (moments - control) * (counts / weight)[:, None, None]
        values, vectors = (x[..., [0, -1]] for x in torch.linalg.eigh(changes))
        ratios = values / (vectors * (control @ vectors)).sum(1)
        logs, largest = ratios.clamp(min=-0.99).log1p().abs().max(1)

        leading, others = vectors[torch.arange(len(counts)), :, largest], rows[controls[environment]]
        own = torch.stack([_tails(x) for x in (rows * leading[environment]).sum(1).split(counts.tolist())])
        theirs = _tails(others[:: 1 + len(others) // CONTROL_ROWS] @ leading.T)
        errors = 2 * (own.maximum(theirs) * counts / weight**2 + theirs / len(others)).sqrt()

        roots = (values * values.new_tensor([-1, 1]) - k**0.5 * errors[:, None]).clamp(min=0).sqrt()
        low, high = (vectors * roots[:, None]).unbind(2)
        axes = torch.stack([high + low, high - low], 1) + 1e-6 * leading[:, None]
        return cls((logs / errors).square() * ~controls, axes / axes.norm(dim=2, keepdim=True))

    def in_place_of(self, shifts: Tensor, errors: Tensor, sizes: Tensor) -> Tensor:
        """The (E, k) shifts, but where a change is clearer: there a shift along its axis that is as clear.

        ``errors`` are the shifts' variances, and ``sizes`` their squared lengths in those.
        """
        chance = chi2.isf(SIGNIFICANCE, shifts.shape[1])
        clearer, shifts = self.sizes > sizes.clamp(min=chance), shifts.clone()
        known, overlaps = (sizes > chance) & ~clearer, self.axes.prod(1).sum(1).abs()
        # Latents' lines are nearly at right angles in these coordinates, which tells a from b.
        for e in sorted(clearer.nonzero()[:, 0].tolist(), key=lambda e: -float(overlaps[e])):
            cosines = (self.axes[e] @ shifts[known].T).square() / shifts[known].square().sum(1)
            axis = self.axes[e, (cosines * (1 - cosines)).sum(1).argmin()]
            shifts[e], known[e] = axis * (self.sizes[e] * errors[e]).sqrt().copysign(axis @ shifts[e]), True
        return shifts


def _tails(x: Tensor) -> Tensor:
    """The factor by which the tails of (rows, ...) values make their variance less sure than that of normal ones."""
    return ((x.pow(4).mean(0) / x.square().mean(0).square() - 1) / 2).nan_to_num().clamp(min=1)
