"""The columns' fit once the latents' directions are known, with a code that is linear in the factors."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from .background import LEAST_SIGNAL, chance_level, in_noise_units
from .columns import Columns
from .direct import clearest, improved
from .sums import Sums
from .table import Table

PASSES = 8  # of EM; a budget, as each reads all rows
# A threshold: a factor within 30° of the latents' directions, whose squared sine this is, is taken for theirs.
ALIGNED = 0.25
LEAST_VARIANCE = 0.1  # that a code starts with, as a share of its error's


def with_latents(columns: Columns, sums: Sums, table: Table, directions: Tensor, means: Tensor) -> Columns:
    """Put latents with these (n, d) directions and (E, n) means beside the factors.

    A latent without a direction takes the largest factor that is left.
    """
    factors, code = columns.factors.loadings[:, : columns.factors.free], directions.T.clone()
    information = sums.information.sum(0) / len(table.known)
    scaled = in_noise_units(columns, information, factors)
    for j in (~directions.any(1)).nonzero()[:, 0].tolist():
        lines = in_noise_units(columns, information, code)
        _, spreads, axes = torch.linalg.svd(
            scaled - lines @ torch.linalg.pinv(lines) @ scaled, full_matrices=False
        )
        left = len(spreads) and spreads[0] ** 2 > LEAST_SIGNAL
        code[:, j] = factors @ axes[0] if left else torch.randn_like(information) / information.sum().sqrt()
    lines, modes = (
        in_noise_units(columns, information, code),
        pad(columns.modes[:, : factors.shape[1]], (len(directions), 0)),
    )
    least = LEAST_VARIANCE * torch.linalg.pinv(lines.T @ lines).diagonal().diag()
    return _shared_out(
        replace(columns.with_hidden(code, factors, modes), means=means, covariance=least), sums, table
    )


def _shared_out(columns: Columns, sums: Sums, table: Table) -> Columns:
    """Give the latents the variance of each background factor that lies along them, or shows little else."""
    (n, free), information = (
        (columns.factors.n, columns.factors.free),
        sums.information.sum(0) / len(table.known),
    )
    code, factors = columns.factors.loadings[:, :n], columns.factors.loadings[:, n:free]
    lines, scaled = (in_noise_units(columns, information, x).double() for x in (code, factors))
    along = torch.linalg.pinv(lines) @ scaled
    rest, whitening = scaled - lines @ along, torch.linalg.cholesky(scaled.T @ scaled).inverse()
    sines, axes = torch.linalg.eigh(whitening @ rest.T @ rest @ whitening.T)
    axes = whitening.T @ axes
    taken = (sines < ALIGNED) | (sines / axes.square().sum(0) < max(LEAST_SIGNAL, chance_level(table)))
    turn = torch.linalg.qr(axes[:, taken], mode="complete").Q.to(code)
    (theirs, others), modes = turn.tensor_split([int(taken.sum())], 1), columns.modes[:, n:free]
    weights = along.to(code) @ theirs
    hidden = torch.cat([columns.modes[:, :n] + modes @ theirs @ weights.T, modes @ others], 1)
    shared = columns.with_hidden(code, factors @ others, hidden)
    return replace(shared, means=columns.means, covariance=columns.covariance + weights @ weights.T)


def refined(
    columns: Columns, table: Table, targeted: Tensor, controls: Tensor, advance: Callable[[], object]
) -> Columns:
    """By EM, with new direct effects wherever one stands out. Both masks are of the E environments."""
    for number in range(PASSES):
        sums = columns.sums(table)
        columns = improved(columns, sums, table, targeted, clearest(columns, sums) & ~controls[:, None])
        columns = _shared_out(columns, sums, table) if number < PASSES - 3 else columns
        advance()
    return columns
