"""How the columns vary together, before it is known which of that variation the experiments target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..._model.column_laws import ColumnLaw
from .columns import Columns
from .direct import clearest, improved
from .sums import Sums
from .table import Table

MOST_FACTORS, SPARE = 30, 8  # a budget, and further directions that the search for them tries
COLUMNS_A_FACTOR = 3  # fewer can't tell a factor from their own noise
# A budget: a factor whose variance is a smaller share of its error's is not worth its cost.
LEAST_SIGNAL = 0.2
CLIP = 5.0  # standard deviations, so that no lone count makes a factor in that search
PLAIN_PASSES, POWER_PASSES, FACTOR_PASSES = 3, 3, 8  # budgets, as each reads all rows
PASSES = 1 + PLAIN_PASSES + POWER_PASSES + FACTOR_PASSES


def fit_background(
    law: ColumnLaw, table: Table, relative: bool, advance: Callable[[], object]
) -> tuple[Columns, Sums]:
    """A factor analysis that sees the rows' environments only in their clearest direct effects.

    Without those, one column that an experiment switches on would pass for a factor. ``advance`` is called after each
    pass.
    """
    columns, none = Columns.first(law, table, relative), torch.zeros_like(table.sizes, dtype=torch.bool)
    for _ in range(PLAIN_PASSES):
        sums = columns.sums(table)
        columns = improved(columns, sums, table, none, clearest(columns, sums))
        advance()
    columns = _with_principal_axes(columns, sums, table, advance)
    for number in range(FACTOR_PASSES):
        columns = improved(columns, sums := columns.sums(table), table, none)
        columns = _pruned(columns, sums, table) if number % 2 else columns
        advance()
    sums = columns.sums(table)
    advance()
    return replace(columns, modes=sums.modes), sums


def chance_level(table: Table) -> float:
    """The largest variance that noise alone gives a factor, over that of its error (Marchenko and Pastur)."""
    return (1 + (len(table.centre) / len(table.known)) ** 0.5) ** 2 - 1


def in_noise_units(columns: Columns, information: Tensor, loadings: Tensor) -> Tensor:
    """(d, k) loadings over each column's noise, less what the depth can stand in for."""
    root = information.sqrt()[:, None]
    depth = root / root.norm() * columns.factors.relative
    return root * loadings - depth @ (depth.T @ (root * loadings))


def _with_principal_axes(
    columns: Columns, sums: Sums, table: Table, advance: Callable[[], object]
) -> Columns:
    """Of the Pearson residuals, by a randomised power iteration."""
    d = len(table.centre)
    most = min(MOST_FACTORS, d // COLUMNS_A_FACTOR)
    product = torch.randn(d, min(d, most + SPARE)).to(table.known)
    for _ in range(POWER_PASSES):
        product, scores = columns.passed(table, partial(_projected, torch.linalg.qr(product).Q))
        advance()
    projected = torch.cat(scores)
    variances, turn = (
        x[..., x.shape[-1] - most :] for x in torch.linalg.eigh(projected.T @ projected / len(projected))
    )
    modes, information = projected @ turn / variances.sqrt(), sums.information.sum(0) / len(projected)
    shares = (1 - 0.5 / variances).clamp(min=0.1)
    loadings = product @ turn * (shares / variances).sqrt() / len(projected) / information.sqrt()[:, None]
    loadings = loadings.nan_to_num(0, 0, 0) * (information / (information + 10 / len(projected)))[:, None]
    return columns.with_hidden(loadings[:, :0], loadings, 0 * modes)


def _projected(basis: Tensor, columns: Columns, table: Table) -> tuple[Tensor, list[Tensor]]:
    """For the Pearson residuals R and a (d, k) basis B: Rᵀ R B, and the rows of R B."""
    factors, product, scores = columns.factors, torch.zeros_like(basis), []
    for chunk in table.chunks():
        signal = factors.signal(columns.modes[chunk.rows], chunk.known, columns.direct[chunk.environment])
        found = factors.law.derivatives(chunk.x, signal, factors.dispersion)
        residuals = found.score.mul_((found.information + 1e-12).rsqrt_()).clamp_(-CLIP, CLIP)
        scores.append(residuals @ basis)
        product.addmm_(residuals.T, scores[-1])
    return product, scores


def _pruned(columns: Columns, sums: Sums, table: Table) -> Columns:
    """With the factors turned to their principal axes, and without the faint ones."""
    loadings = columns.factors.loadings[:, : columns.factors.free]
    scaled = in_noise_units(columns, sums.information.sum(0) / len(table.known), loadings)
    variances, turn = torch.linalg.eigh(scaled.T @ scaled)
    turn = turn[:, variances > max(LEAST_SIGNAL, chance_level(table))].flip(1)
    return columns.with_hidden(loadings[:, :0], loadings @ turn, columns.modes[:, : len(turn)] @ turn)
