"""The columns' fit once the latents' directions are known, and each row's code as an estimate with an error.

The estimate is the mode of the row's likelihood, with its background integrated out. Unlike an expected code, it owes
nothing to a prior on the latents, so the graphs can be weighed on it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.factors import Bends
from ..._model.residual import random_frequencies
from .background import FAINT, chance_level, in_noise_units
from .columns import Columns
from .direct import clearest, improved_effects
from .sums import Sums
from .table import Table

PASSES = 8
ALIGNED = 0.25  # the squared sine of an angle with the latents' directions, within which a factor is taken for theirs
LEAST_VARIANCE = 0.1  # that a code starts with, as a share of its error's
BIMODAL = 0.4  # the variance along an experiment's mean shift, in its squared length, if some 30% of its rows escape
DAMPING = 0.01  # the share of the usual information that a row is granted where it has next to none
BENDS_A_LATENT, MOST_BENDS = 6, 24  # a budget
FAINT_BEND = 0.01  # the variance under which a combination of the cosines is damped
STEPS = 3  # of Newton's method, for the estimates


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
        left = len(spreads) and spreads[0] ** 2 > FAINT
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
    taken = (sines < ALIGNED) | (sines / axes.square().sum(0) < max(FAINT, chance_level(table)))
    turn = torch.linalg.qr(axes[:, taken], mode="complete").Q.to(code)
    (theirs, others), modes = turn.tensor_split([int(taken.sum())], 1), columns.modes[:, n:free]
    weights = along.to(code) @ theirs
    hidden = torch.cat([columns.modes[:, :n] + modes @ theirs @ weights.T, modes @ others], 1)
    shared = columns.with_hidden(code, factors @ others, hidden)
    return replace(shared, means=columns.means, covariance=columns.covariance + weights @ weights.T)


def _with_bends(columns: Columns) -> Columns:
    """With loadings of 0, and suited to the rows' present codes."""
    factors, code = columns.factors, pad(columns.modes[:, : columns.factors.n], (0, 1), value=1.0).double()
    count, mean, spread = (
        min(BENDS_A_LATENT * factors.n, MOST_BENDS),
        code[:, :-1].mean(0),
        code[:, :-1].T.cov(),
    )
    whitening = torch.linalg.cholesky(spread.reshape(factors.n, factors.n)).inverse()
    frequencies = random_frequencies(torch.cat([whitening, -(whitening @ mean)[:, None]], 1), count)
    cosines = (code @ frequencies.T).cos()
    linear = torch.linalg.solve(code.T @ code, code.T @ cosines)
    variances, axes = torch.linalg.eigh((cosines - code @ linear).T @ (cosines - code @ linear) / len(code))
    weights = torch.cat([torch.eye(count).to(code), -linear]) @ axes / (variances + FAINT_BEND).sqrt()
    before, after = factors.loadings.tensor_split([factors.hidden], 1)
    loadings, bends = (
        torch.cat([before, pad(after, (count, 0))], 1),
        Bends(frequencies.to(before), weights.to(before)),
    )
    return replace(columns, factors=replace(factors, loadings=loadings, bends=bends))


def refined(
    columns: Columns, table: Table, targeted: Tensor, controls: Tensor, advance: Callable[[], object]
) -> Columns:
    """By EM, with new direct effects wherever one stands out. Both masks are of the E environments."""
    columns = _with_bends(replace(columns, modes=columns.sums(table).modes))
    advance()
    for number in range(PASSES):
        sums = columns.sums(table)
        direct = improved_effects(columns, sums, clearest(columns, sums)) * ~controls[:, None]
        columns = replace(columns.improved(sums, table, targeted), direct=direct)
        columns = _shared_out(columns, sums, table) if number < PASSES - 3 else columns
        advance()
    return columns


def curvature(columns: Columns, sums: Sums, codes: "Codes") -> float:
    """How far the bends move the signal, as a share of how far the code does."""
    factors, information = columns.factors, sums.information.sum(0)
    lines, bends = (
        in_noise_units(columns, information, factors.loadings[:, part])
        for part in (slice(factors.n), factors.bent)
    )
    spread = codes.estimates.T @ codes.estimates / len(codes.estimates) - codes.errors.mean(0)
    some = factors.bends(columns.modes[:, : factors.n]) if factors.bends else columns.modes[:, :0]
    return (
        float(
            (bends @ (some.T @ some / len(some)) * bends).sum()
            / (lines @ spread * lines).sum().clamp(min=1e-12)
        )
        ** 0.5
    )


@dataclass(frozen=True)
class Codes:
    """Of all N rows.

    Attributes:
        estimates: (N, n).
        errors: (N, n, n), their covariances.
        touched: for each environment, the (rows, J) values and usual signals of the columns that it acts on directly.
    """

    estimates: Tensor
    errors: Tensor
    touched: list[tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, columns: Columns, table: Table) -> Self:
        factors, n, doubt = columns.factors, columns.factors.n, columns.doubt
        assert doubt is not None
        estimates, errors = (
            columns.modes.new_empty(len(table.known), n),
            columns.modes.new_empty(len(table.known), n, n),
        )
        touched: list[list[tuple[Tensor, Tensor]]] = [[] for _ in table.values]
        for chunk in table.chunks():
            mean, direct, mode = (
                columns.means[chunk.environment],
                columns.direct[chunk.environment],
                columns.modes[chunk.rows],
            )
            precision = factors.precision(columns.covariance + BIMODAL * mean.outer(mean))
            for _ in range(STEPS if mean.any() else 1):
                step = factors.step(
                    chunk.x, chunk.known, direct, mode, pad(mean, (0, factors.hidden - n)), precision
                )
                mode = step.mode
            # The loadings were fitted to this row too. To first order, this leaves it out of them.
            features = factors.features(mode, chunk.known)
            own = (step.derivatives.curvature @ doubt.flatten(1)).view(
                len(mode), *doubt.shape[1:]
            ) @ features[..., None]
            whole = step.covariance[:, :n, :n].double().inverse()
            information = whole - precision[:n, :n]
            error = (information + DAMPING * information.mean(0) + 1e-6 * whole).inverse()
            slope = whole @ (mode[:, :n] - mean).double()[..., None] - own
            estimates[chunk.rows], errors[chunk.rows] = mean + (error @ slope)[..., 0], (error + error.mT) / 2
            usual = features @ factors.loadings[direct != 0].T + chunk.known[:, -1:]
            touched[chunk.environment].append((chunk.x[:, direct != 0], usual))
        return cls(
            estimates,
            errors,
            [(torch.cat([x for x, _ in own]), torch.cat([s for _, s in own])) for own in touched],
        )

    def standardised(self, columns: Columns) -> tuple[Self, Columns]:
        """The same fit, with estimates whose variance is 1."""
        scale, loadings = self.estimates.square().mean(0).sqrt(), columns.factors.loadings
        loadings = loadings * pad(scale, (0, loadings.shape[1] - len(scale)), value=1.0)
        bends = columns.factors.bends and columns.factors.bends.rescaled(scale)
        return (
            replace(self, estimates=self.estimates / scale, errors=self.errors / scale.outer(scale)),
            replace(
                columns,
                factors=replace(columns.factors, loadings=loadings, bends=bends),
                means=columns.means / scale,
                covariance=columns.covariance / scale.outer(scale),
            ),
        )
