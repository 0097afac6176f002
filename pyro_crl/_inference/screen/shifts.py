"""Each environment's mean signal, with the error that its rows, its replicates and its covariates leave in it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from .background import LEAST_SIGNAL, chance_level, in_noise_units
from .columns import Columns, leverages
from .direct import LEAST_INFORMATION
from .line_model import BROAD
from .replicates import Group, Replicates
from .space import Space
from .spreads import Spreads
from .sums import Sums
from .table import Table

PAIRS = 128  # a budget: the pairs of control rows that show how far the errors are correlated
TIED = 0.5  # a budget: the correlation of two shifts' errors from which the sampler also moves them together


@dataclass(frozen=True)
class Shifts:
    """On the CPU.

    Attributes:
        design: (E, c), each environment's mean covariates, less those of the controls.
        groups: the shifts in each group of the space's coordinates, without the direct effects.
        effects: for each group, the (c, ·) effects of the covariates that the shifts are less.
        direct: (E, d), the direct effects, on the few columns that stand out from the rest of a shift.
        rows: (E,), the independent rows that would measure a shift in the columns as well.
        ties: (E,) labels. Environments share one if most of their error is that of the same covariates' effects.
    """

    design: np.ndarray
    groups: list[Group]
    effects: list[np.ndarray]
    direct: Tensor
    rows: Tensor
    ties: np.ndarray
    space: Space

    @classmethod
    def of(cls, columns: Columns, sums: Sums, table: Table, controls: Tensor) -> Self:
        space, replicates, spreads = _measured(columns, sums, table, controls)
        groups = [replicates.pooled(space, g) for g in range(2)]
        design = replicates.design_of_environments(controls)
        doubt = np.linalg.inv(groups[1].information + np.eye(design.shape[1]) / BROAD)
        common = design @ doubt @ design.T
        variances = groups[1].errors + common.diagonal()
        ties = connected_components(common > TIED * np.sqrt(np.outer(variances, variances)))[1]
        rows = torch.as_tensor(1 / variances).float()

        shifts = space.shifts(*(torch.as_tensor(group.shifts).float() for group in groups))
        usual = rows * controls.cpu()
        shifts = shifts - usual @ shifts / usual.sum()
        direct, rest = space.refitted(shifts, space.outlying(shifts, 1 / (1 / rows + 1 / usual.sum())))
        along, across = space.coordinates(shifts - direct - rest)
        if spreads is not None:
            errors = torch.as_tensor(groups[0].errors).float()
            beyond = (across.square().sum(1) / (1 / rows + 1 / usual.sum()) - space.dimensions[1]).clamp(
                min=0
            )
            along = spreads.in_place_of(along, errors, along.square().sum(1) / errors + beyond)
        groups = [
            replace(group, shifts=own.double().numpy())
            for group, own in zip(groups, (along, across), strict=True)
        ]
        fitted = space.coordinates(
            columns.factors.loadings[:, columns.factors.hidden : -1].T.cpu() / space.noise
        )
        effects = [group.effects + own.numpy() for group, own in zip(groups, fitted, strict=True)]
        return cls(design, groups, effects, columns.direct.cpu() + direct * space.noise, rows, ties, space)

    @cached_property
    def errors(self) -> np.ndarray:
        """(groups, E)."""
        return np.stack([group.errors for group in self.groups])

    @cached_property
    def dimensions(self) -> np.ndarray:
        """(groups, 1)."""
        return np.array(self.space.dimensions)[:, None]

    @property
    def sizes(self) -> np.ndarray:
        """(E,): each shift's squared length, in its own errors."""
        return np.asarray(sum((group.shifts**2).sum(1) for group in self.groups) * self.rows.numpy())

    def signal(self, coordinates: list[np.ndarray]) -> Tensor:
        """From each group's coordinates to the signal's own units."""
        return self.space.shifts(*(torch.as_tensor(x).float() for x in coordinates)) * self.space.noise


def _measured(
    columns: Columns, sums: Sums, table: Table, controls: Tensor
) -> tuple[Space, Replicates, Spreads | None]:
    """To first order in what the fit of the columns leaves of each row, in units of each column's noise.

    There are no spreads unless some factor varies within the controls' replicates.
    """
    factors, total = columns.factors, len(table.known)
    information, k = sums.information.sum(0) / total + 1e-12, factors.free
    precision = information.square() / (
        (sums.squares + information * leverages(factors, sums)) / total + 1e-12
    )
    scaled = in_noise_units(columns, precision, factors.loadings[:, :k])
    basis = torch.linalg.qr(torch.cat([precision.sqrt()[:, None][:, : factors.relative], scaled], 1)).Q
    axes = basis[:, factors.relative :]

    # A row's unbiased estimate along the factors is linear in its mode. Its scores give the rest.
    unbiasing = scaled.T @ axes + (axes.T @ scaled).inverse()
    estimates = sums.modes[:, :k] @ unbiasing
    informed = sums.information.sort(0).values[len(table.sizes) // 2] >= LEAST_INFORMATION

    def in_columns(along: Tensor, scores: Tensor) -> Tensor:
        rest = scores * precision.sqrt() / information * informed
        return along @ axes.T + rest - rest @ basis @ basis.T

    scores, weights = (
        (sums.scores, sums.information) if table.replicates is None else _of_replicates(columns, table)
    )
    sizes = table.by_replicate(torch.ones_like(table.known[:, :1]))
    means, design = (table.by_replicate(x) / sizes for x in (estimates, table.known[:, :-1]))
    within, varied = estimates - means[table.replicate], table.known[:, :-1] - design[table.replicate]
    slopes = sums.slope[:, factors.hidden : -1].T - design.T @ scores
    replicates = Replicates(
        (table.by_replicate(table.environment[:, None].double()) / sizes).round()[:, 0].long().cpu().numpy(),
        sizes[:, 0].double().cpu().numpy(),
        design.double().cpu().numpy(),
        in_columns(means, scores * (information / (weights + 1e-12) / sizes).sqrt()).cpu(),
        (varied.double().T @ varied.double()).cpu().numpy(),
        in_columns(varied.T @ within, slopes).cpu(),
    )
    several = (sizes > 1)[table.replicate, 0]
    contrasts = (within * (sizes / (sizes - 1)).sqrt()[table.replicate])[several]
    noise, least = precision.clamp(min=1e-12).rsqrt(), max(LEAST_SIGNAL, chance_level(table))
    space = Space.of(noise, basis, informed, contrasts, controls[table.environment][several], least)
    whitening, spreads = space.coordinates(axes.T.cpu())[0], None
    if whitening.shape[1] and controls[table.environment][several].any():
        doubts = (unbiasing.T @ sums.covariances[:, :k, :k] @ unbiasing / table.sizes[:, None, None]).cpu()
        spreads = Spreads.of(
            contrasts.cpu() @ whitening,
            table.environment[several].cpu(),
            whitening.T @ doubts @ whitening,
            controls.cpu(),
        )

    e = int((table.sizes * controls).argmax())
    chunk = table.chunk(e, 0, 2 * min(PAIRS, len(table.values[e]) // 2))
    signal = factors.signal(sums.modes[chunk.rows], chunk.known, columns.direct[e])
    rows = in_columns(
        estimates[chunk.rows], factors.law.derivatives(chunk.x, signal, factors.dispersion).score
    )
    return space.with_errors_like((rows[::2] - rows[1::2]).cpu()), replicates, spreads


def _of_replicates(columns: Columns, table: Table) -> tuple[Tensor, Tensor]:
    """The (U, d) sums of each one's scores, and of their information."""
    scores, information = torch.cat(columns.passed(table, _sums_of_replicates)[0], 1)
    return scores, information


def _sums_of_replicates(columns: Columns, table: Table) -> tuple[list[Tensor]]:
    factors, sums = columns.factors, [columns.modes.new_zeros(())] * len(table.values)
    assert table.replicates is not None
    for chunk in table.chunks():
        e = chunk.environment
        signal = factors.signal(columns.modes[chunk.rows], chunk.known, columns.direct[e])
        found = factors.law.derivatives(chunk.x, signal, factors.dispersion)
        places = torch.arange(int(table.replicates[table.rows_of(e)].max()) + 1, device=signal.device)
        members = (table.replicates[chunk.rows] == places[:, None]).to(signal)
        sums[e] = sums[e] + torch.stack([members @ found.score, members @ found.information])
    return (sums,)
