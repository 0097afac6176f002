"""Coordinates of the signal in which a row's error is standard normal.

They form two groups: those along the factors that vary within replicates, and the rest. A latent that varies from row
to row shifts the first, which are few, so that a weak shift shows. What only differs between replicates is no such
factor, or every offset of a well would pass for one.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .direct import even_odds

# The prior's most columns on which an experiment without a latent has direct effects.
MOST_DIRECT, MOST_DIRECT_SHARE = 8, 0.1
SHRINKING_STEPS = 40  # a budget
PRIOR_ROWS = 10  # for each factor: the weight of all environments' covariance, as the prior of the control's


@dataclass(frozen=True)
class Space:
    """Of signals in units of each column's ``noise``, in float32 on the CPU.

    Attributes:
        basis: (d, h), orthonormal. It spans the depth, if there is one, and then the factors.
        whitening: (k, h), from coordinates in that basis to those of the first group.
        informed: (d,) booleans, the columns that count in the second group.
        independence: the share of the second group's dimensions that its errors fill. It is under 1 if the columns
            are correlated beyond the factors, and those coordinates are then shrunk to what they are worth.
    """

    noise: Tensor
    basis: Tensor
    whitening: Tensor
    informed: Tensor
    independence: float = 1.0

    @classmethod
    def of(
        cls, noise: Tensor, basis: Tensor, informed: Tensor, within: Tensor, usual: Tensor, least: float
    ) -> Self:
        """From (·, k) contrasts of rows along the basis's last k axes, of which those in ``usual`` are of controls.

        A factor is kept if its variance is over the ``least`` share of its error's.
        """
        depths, eye = basis.shape[1] - within.shape[1], torch.eye(within.shape[1]).to(within)
        variances, turn = torch.linalg.eigh((within.T @ within + eye) / (len(within) + 1))
        kept = variances > 1 + least
        own, weight = within[usual] @ turn[:, kept], PRIOR_ROWS * int(kept.sum())
        covariance = (own.T @ own + weight * variances[kept].diag()) / (len(own) + weight)
        whitening = torch.nn.functional.pad(torch.linalg.cholesky(covariance).inverse(), (depths, 0))
        basis = torch.cat([basis[:, :depths], basis[:, depths:] @ turn[:, kept]], 1)
        return cls(noise.cpu(), basis.cpu(), whitening.cpu(), informed.cpu())

    def with_errors_like(self, errors: Tensor) -> Self:
        """Given independent (·, d) errors, whose covariance C fills (tr C)² / tr C² dimensions (Satterthwaite)."""
        rest = self.coordinates(errors)[1].double()
        products = rest @ rest.T
        across = products[~torch.eye(len(rest), dtype=torch.bool)].square().mean()
        filled = (products.diagonal().mean().square() / across).nan_to_num(math.inf)
        return replace(self, independence=float((filled / self.dimensions[1]).clamp(max=1)))

    @property
    def leak(self) -> float:
        """The mean variance of a coordinate of the first group, under a standard normal offset in each column."""
        return float(self.whitening.square().sum()) / max(len(self.whitening), 1)

    @property
    def dimensions(self) -> tuple[int, int]:
        rest = float((1 - self.basis.square().sum(1)) @ self.informed.float())
        return len(self.whitening), max(1, round(self.independence * rest))

    def coordinates(self, shifts: Tensor) -> tuple[Tensor, Tensor]:
        along = shifts @ self.basis
        rest = (shifts - along @ self.basis.T)[:, self.informed]
        return along @ self.whitening.T, rest * self.independence**0.5

    def shifts(self, along: Tensor, rest: Tensor) -> Tensor:
        """The inverse of :meth:`coordinates`."""
        shifts = along @ torch.linalg.pinv(self.whitening).T @ self.basis.T
        shifts[:, self.informed] += rest / self.independence**0.5
        return shifts

    def outlying(self, shifts: Tensor, rows: Tensor) -> Tensor:
        """How far each column lies beyond its fence: Huber's estimate, with a scale for each environment."""
        errors, excess = (self._diagonal / rows[:, None]).sqrt(), torch.zeros_like(shifts)
        rate = 1 / max(
            1.0, float(torch.linalg.matrix_norm(self.whitening, 2)) ** 2 if len(self.whitening) else 1
        )
        fence = even_odds(shifts.shape[1])
        for _ in range(SHRINKING_STEPS):
            slope = self._times_precision(shifts - excess)
            scale = (
                (slope / errors)[:, self.informed]
                .square()
                .mean(1, keepdim=True)
                .nan_to_num(1)
                .clamp(min=1)
                .sqrt()
            )
            moved = excess + rate * slope
            excess = moved.sign() * (moved.abs() - rate * fence * scale * errors).clamp(min=0) * self.informed
        return excess

    def refitted(self, shifts: Tensor, excess: Tensor) -> tuple[Tensor, Tensor]:
        """Least squares for each environment's few columns with the largest excess; and the others' excess."""
        count = min(MOST_DIRECT, math.ceil(MOST_DIRECT_SHARE * shifts.shape[1]))
        sizes, places = (excess.abs() * self._diagonal.sqrt()).topk(count)
        chosen, used, rest = self.basis[places], sizes > 0, excess.scatter(1, places, 0)
        along = chosen @ self.whitening.T
        among = torch.eye(count) - chosen @ chosen.mT + along @ along.mT
        among = torch.where(used[..., None] & used[:, None], among, 0) + (~used + 1e-4).diag_embed()
        slope = self._times_precision(shifts - rest).gather(1, places) * used
        return torch.zeros_like(shifts).scatter(1, places, torch.linalg.solve(among, slope)), rest

    def _times_precision(self, shifts: Tensor) -> Tensor:
        along = shifts @ self.basis
        return shifts + (along @ self.whitening.T @ self.whitening - along) @ self.basis.T

    @property
    def _diagonal(self) -> Tensor:
        """Of the precision."""
        along = (self.basis @ self.whitening.T).square().sum(1)
        return (1 - self.basis.square().sum(1) + along).clamp(min=1e-6)
