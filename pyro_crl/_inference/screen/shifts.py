"""Each environment's mean signal, in coordinates in which its error is standard normal over the root of its rows.

The coordinates form two groups: those along the factors, and the rest. A latent that varies from row to row shifts
the first, which are few, so that a weak shift shows.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .background import in_noise_units
from .columns import Columns, leverages
from .direct import LEAST_INFORMATION, even_odds
from .sums import Sums
from .table import Table

# The prior's most columns on which an experiment without a latent has direct effects.
MOST_DIRECT, MOST_DIRECT_SHARE = 8, 0.1
SHRINKING_STEPS = 40  # a budget
PRIOR_ROWS = 10  # for each factor: the weight of all environments' covariance, as the prior of the control's


@dataclass(frozen=True)
class Shifts:
    """In float32 on the CPU.

    Attributes:
        rows: (E,).
        groups: the (E, ·) coordinates of each, without the direct effects.
        direct: (E, d), those effects, on the few columns that stand out from the rest of a shift.
    """

    rows: Tensor
    groups: tuple[Tensor, Tensor]
    direct: Tensor
    space: "Space"

    @classmethod
    def of(cls, columns: Columns, sums: Sums, table: Table, controls: Tensor) -> Self:
        space, shifts = Space.of(columns, sums, table, controls)
        rows = table.sizes.cpu().float()
        shifts = shifts - _weighted_median(shifts, rows.sqrt())
        excess = space.outlying(shifts, rows)
        direct, rest = space.refitted(shifts, excess)
        return cls(
            rows,
            space.coordinates(shifts - direct - rest),
            columns.direct.cpu() + direct * space.noise,
            space,
        )


@dataclass(frozen=True)
class Space:
    """Of signals in units of each column's ``noise``.

    Attributes:
        basis: (d, h), orthonormal. It spans the depth, if there is one, and then the factors.
        whitening: (k, h), from coordinates in that basis to those of the first group.
        informed: (d,) booleans, the columns that count in the second group.
    """

    noise: Tensor
    basis: Tensor
    whitening: Tensor
    informed: Tensor

    @classmethod
    def of(cls, columns: Columns, sums: Sums, table: Table, controls: Tensor) -> tuple[Self, Tensor]:
        """Also returns the (E, d) shifts."""
        factors, sizes, total = columns.factors, table.sizes[:, None], len(table.known)
        information, k = sums.information.sum(0) / total + 1e-12, factors.free
        precision = information.square() / (
            (sums.squares + information * leverages(factors, sums)) / total + 1e-12
        )
        scaled = in_noise_units(columns, precision, factors.loadings[:, :k])
        depth = precision.sqrt()[:, None][:, : factors.relative]
        basis = torch.linalg.qr(torch.cat([depth, scaled], 1)).Q

        # A row's unbiased estimate along the factors is linear in its mode, so the control's modes give its error.
        along = basis[:, factors.relative :].T @ scaled
        estimates = sums.modes[:, :k] @ (along.T + along.inverse())
        means = table.by_environment(estimates) / sizes
        within, weight = estimates - means[table.environment], PRIOR_ROWS * k
        own = within[controls[table.environment]]
        covariance = (own.T @ own + weight * within.T @ within / total) / (len(own) + weight)
        whitening = (
            torch.linalg.cholesky(covariance).inverse()
            @ torch.eye(factors.hidden).to(own)[factors.relative :]
        )

        informed = sums.information.sort(0).values[len(sizes) // 2] >= LEAST_INFORMATION
        rest = sums.scores * (precision / information / (sums.information + 1e-12) / sizes).sqrt() * informed
        shifts = means @ basis[:, factors.relative :].T + rest - rest @ basis @ basis.T
        return cls(
            *(x.cpu() for x in (precision.clamp(min=1e-12).rsqrt(), basis, whitening, informed))
        ), shifts.cpu()

    @property
    def dimensions(self) -> tuple[int, int]:
        return len(self.whitening), max(
            1, round(float((1 - self.basis.square().sum(1)) @ self.informed.float()))
        )

    def coordinates(self, shifts: Tensor) -> tuple[Tensor, Tensor]:
        along = shifts @ self.basis
        return along @ self.whitening.T, (shifts - along @ self.basis.T)[:, self.informed]

    def signal(self, along: Tensor, rest: Tensor) -> Tensor:
        """The inverse of :meth:`coordinates`, in the signal's own units."""
        shifts = along @ torch.linalg.pinv(self.whitening).T @ self.basis.T
        shifts[:, self.informed] += rest
        return shifts * self.noise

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


def _weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Of each column, between the two values that share the middle."""
    ordered, order = values.sort(0)
    ends = weights[order].cumsum(0) / weights.sum()
    middle = (ends.clamp(0.4, 0.6) - (ends - weights[order] / weights.sum()).clamp(0.4, 0.6)) / 0.2
    return (ordered * middle).sum(0)
