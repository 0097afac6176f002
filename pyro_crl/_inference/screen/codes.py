"""Each row's factors, and then its code, as an estimate with an error.

The estimate is the mode of the row's likelihood. Unlike an expected value, it owes nothing to a prior on the latents,
so the graphs can be weighed on it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._environments.shards import Parts
from ..._model.surface import Evidence, Surface
from .columns import Columns
from .surface import Estimated
from .table import Chunk, Table

# Of the prior along an experiment's mean shift, in its squared length, if some 30% of its rows escape.
ESCAPE_VARIANCE = 0.4
# A tolerance: the share of the usual information that a row is granted where it has next to none.
DAMPING = 0.01
RIDGE = 1e-4  # a tolerance: the information about a latent that no row shows, which float32 can still invert
STEPS = 3  # of Newton's method; a budget


def estimated_factors(columns: Columns, table: Table) -> Estimated:
    parts, error = columns.passed(table, _factors)
    factors, sizes = (torch.cat(each) for each in zip(*parts, strict=True))
    return Estimated(factors, sizes / sizes.mean(), (error * sizes.mean() / len(sizes)).to(sizes))


def _factors(columns: Columns, table: Table) -> tuple[list[list[Tensor]], Tensor]:
    """Each chunk's estimates and the sizes of their errors; and the sum of the errors, each over its size."""
    free, parts, error = columns.factors.free, [], columns.modes.new_zeros(())
    for _, mode, evidence in _evidence(columns, table):
        mode = mode[:, :free].double()
        step, errors = _step(evidence.along(mode, torch.eye(free).to(mode)))
        size = (errors.logdet() / max(free, 1)).exp()
        parts.append([x.to(columns.modes) for x in (mode + step, size)])
        error = (errors / size[:, None, None]).sum(0) + error
    return parts, error


@dataclass(frozen=True)
class Codes:
    """Of all N rows.

    Attributes:
        estimates: (N, n).
        errors: (N, n, n), their covariances. They are right on average in each environment, and differ by what each
            row's columns hold. They leave out the surface's slope at the row: that is a function of the estimate, so
            a density that was given it would see the estimate twice.
        expected: (N, n), the posterior modes under the prior of a lone row.
        unevenness: (N, n), the logarithm of the factor by which that slope changes each variance.
        touched: for each environment, the (rows, J) values and usual signals of the columns that it acts on directly.
    """

    estimates: Tensor
    errors: Tensor
    expected: Tensor
    unevenness: Tensor
    touched: list[tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, columns: Columns, table: Table, surface: Surface) -> Self:
        parts, touched = columns.passed(table, partial(_codes, surface))
        estimates, errors, expected, local = (torch.cat(each) for each in zip(*parts, strict=True))
        right, found = (torch.linalg.cholesky(table.by_environment(x)) for x in (local, errors))
        size = (right @ found.inverse())[table.environment]
        errors = size @ errors @ size.mT
        joined = [(torch.cat([x for x, _ in own]), torch.cat([s for _, s in own])) for own in touched]
        return cls(estimates, errors, expected, (local / errors).diagonal(dim1=1, dim2=2).log(), joined)


def _codes(surface: Surface, columns: Columns, table: Table) -> Parts:
    """Each chunk's estimates, errors, modes and errors at its own slopes; and each environment's touched columns."""
    factors, parts, plane = columns.factors, [], surface.slopes(surface.starts).mean(0)
    touched: list[list[tuple[Tensor, Tensor]]] = [[] for _ in table.values]
    for chunk, mode, evidence in _evidence(columns, table):
        evidence = evidence.without(surface.background)
        code = surface.code(evidence)
        step, local = _step(evidence.along(surface(code), surface.slopes(code)))
        errors = _step(evidence.along(surface(code), plane))[1]
        parts.append([x.to(mode) for x in (code + step, errors, code, local)])
        direct = columns.direct[chunk.environment] != 0
        usual = factors.features(mode, chunk.known) @ factors.loadings[direct].T + chunk.known[:, -1:]
        touched[chunk.environment].append((chunk.x[:, direct], usual))
    return parts, touched


def _evidence(columns: Columns, table: Table) -> Iterator[tuple[Chunk, Tensor, Evidence]]:
    """With the modes of the hidden values, at which the likelihood is expanded."""
    factors, doubt = columns.factors, columns.doubt
    assert doubt is not None
    for chunk in table.chunks():
        shift, direct = columns.means[chunk.environment], columns.direct[chunk.environment]
        precision = factors.precision(columns.covariance + ESCAPE_VARIANCE * shift.outer(shift))
        mode, mean = columns.modes[chunk.rows], pad(shift, (0, factors.hidden - factors.n))
        for _ in range(STEPS if shift.any() else 1):
            step = factors.step(chunk.x, chunk.known, direct, mode, mean, precision)
            mode = step.mode
        found = factors.evidence(mode, step.covariance, mean, precision)
        # The loadings were fitted to this row too. To first order, this leaves it out of them.
        own = (step.derivatives.curvature @ doubt.flatten(1)).view(len(mode), *doubt.shape[1:])
        own = (own @ factors.features(mode, chunk.known)[..., None])[..., 0]
        yield chunk, mode, Evidence(found.slope - own, found.information)


def _step(local: Evidence) -> tuple[Tensor, Tensor]:
    """To the mode of the likelihood; and the covariance of its error."""
    usual = local.information.mean(0)
    errors = (local.information + DAMPING * usual + RIDGE * torch.eye(len(usual)).to(usual)).inverse()
    return (errors @ local.slope[..., None])[..., 0], (errors + errors.mT) / 2
