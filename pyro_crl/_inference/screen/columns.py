"""Fitting the columns by EM, under a prior on the rows' codes that needs no graph.

That prior is a normal with one covariance, and a mean of its own for each experiment that has a target.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._environments.shards import Parts
from ..._model.column_laws import ColumnLaw
from ..._model.factors import Factors, symmetric
from .sums import Sums
from .table import Table

FREEDOM = 3.0  # of the t prior on a loading. Each hidden value and each covariate has its own scale
LEAST_SCALE, BROAD = 1e-3, 10.0  # of that prior, and of an intercept's
FIXED_PRECISION = 1e12  # of the prior that holds a loading on the depth at 1
LONGEST_STEP = 1.0  # of Newton's method in a loading. Over a longer one, a log-link is far from quadratic
COLUMNS_AT_ONCE = 2048  # bounds the memory of the columns' regressions
MEAN_PRECISION = 0.01  # of the prior on an experiment's mean code


@dataclass(frozen=True)
class Columns:
    """The state of the fit.

    Attributes:
        modes: (N, h), each row's hidden values.
        means: (E, n), of the codes.
        covariance: (n, n), of the codes within environments.
        direct: (E, d), what each experiment adds to the signal of some columns, on average over its rows.
        doubt: (d, n + k, p), the posterior covariance of each column's free loadings with all of its loadings.
    """

    factors: Factors
    modes: Tensor
    means: Tensor
    covariance: Tensor
    direct: Tensor
    doubt: Tensor | None = None

    @classmethod
    def first(cls, law: ColumnLaw, table: Table, relative: bool) -> Self:
        """Each column has its mean, and nothing else."""
        (d,), like = table.centre.shape, table.known
        totals, sizes = table.passed(lambda *_: _totals)
        intercepts = law.link((totals + 0.5) / (sizes + 0.5))[:, None]
        loadings = torch.cat([like.new_ones(d, int(relative)), pad(intercepts, (like.shape[1] - 1, 0))], 1)
        factors = Factors(law, loadings, like.new_full((d,), 0.3), 0, 0, relative)
        environments = len(table.sizes)
        return cls(
            factors,
            like.new_zeros(len(like), int(relative)),
            like.new_zeros(environments, 0),
            like.new_zeros(0, 0),
            like.new_zeros(environments, d),
        )

    def passed(self, table: Table, work: Callable[[Self, Table], Parts]) -> Parts:
        """A pass over all rows, in which ``work`` gets each shard's part of this state and of the table."""

        def part(own: slice, rows: slice) -> Callable[[Table], Parts]:
            modes, means, direct = (x.clone() for x in (self.modes[rows], self.means[own], self.direct[own]))
            return partial(work, replace(self, modes=modes, means=means, direct=direct))

        return table.passed(part)

    def sums(self, table: Table) -> Sums:
        return cast(Sums, replace(self, doubt=None).passed(table, Columns._sums)[0])

    def _sums(self, table: Table) -> tuple[Sums]:
        means, precision = pad(self.means, (0, self.factors.hidden - self.factors.n)), self.factors.precision
        return (Sums.of(self.factors, table, self.direct, self.modes, means, precision(self.covariance)),)

    def improved(self, sums: Sums, table: Table, targeted: Tensor) -> Self:
        """The M step. ``targeted`` says which of the E environments have a mean of their own."""
        old, slopes = self.factors, sums.slope - _spread(self.factors, sums)
        parts = zip(*(x.split(COLUMNS_AT_ONCE) for x in (old.loadings, sums.second, slopes)), strict=True)
        scales = _scales(old.loadings)
        found = zip(*(_regress(old, scales, *part) for part in parts), strict=True)
        loadings, doubt = (torch.cat(each).to(old.loadings) for each in found)
        # Pearson's statistic falls short of the count by what the hidden values have taken up.
        ratio = sums.pearson / (sums.counts - leverages(old, sums)).clamp(min=1)
        step = (ratio - 1) * (sums.pearson + 1) / (sums.squares + 1 / old.dispersion.clamp(min=1))
        dispersion = (old.dispersion + step).clamp(old.dispersion / 4, 4 * old.dispersion + 1)
        factors = replace(old, loadings=loadings, dispersion=dispersion.clamp(min=old.law.least_dispersion))
        return replace(self, factors=factors, modes=sums.modes, doubt=doubt)._standardised(
            sums, table, targeted
        )

    def _standardised(self, sums: Sums, table: Table, targeted: Tensor) -> Self:
        """Fit the hidden values' own law, and move what the prior fixes of it into the loadings.

        This parameter expansion saves EM hundreds of steps.
        """
        factors, (n, free, h) = self.factors, (self.factors.n, self.factors.free, self.factors.hidden)
        modes, loadings, doubts = self.modes.double(), factors.loadings.double(), sums.covariances.double()
        precision, means, sizes = self.covariance.double().inverse(), self.means.double(), table.sizes
        known = pad(table.known[:, :-1], (0, 1), value=1.0).double()

        slopes = (table.by_environment(modes)[:, :n] - sizes[:, None] * means) @ precision
        information = sizes[:, None, None] * precision - precision @ doubts[:, :n, :n] @ precision
        information.diagonal(dim1=1, dim2=2).add_(MEAN_PRECISION)
        errors = modes - pad(means, (0, h - n))[table.environment]
        means = (means + torch.linalg.solve(information, slopes - MEAN_PRECISION * means)) * targeted[:, None]

        # What the covariates explain of any hidden value goes to them. So does what the code explains of the
        # background, along a line on which the experiments' means lie too.
        explained = _slopes(known, errors)
        causes = torch.cat([known, modes[:, :n] - errors[:, :n], errors[:, :n]], 1)
        explained[:, n:], along, _ = _slopes(causes, errors[:, n:]).split([len(explained), n, n])
        loadings[:, h:] += loadings[:, :h] @ explained.T
        modes, errors = (x - known @ explained for x in (modes, errors))
        shear = torch.eye(h).to(modes)
        shear[n:, :n] = -along.T
        errors[:, n:] -= modes[:, :n] @ along
        modes, loadings[:, :h], doubts = (
            modes @ shear.T,
            loadings[:, :h] @ shear.inverse(),
            shear @ doubts @ shear.T,
        )

        covariance = ((errors.T @ errors + doubts.sum(0)) / len(errors))[:free, :free]
        back = torch.eye(h).to(modes)  # from the new hidden values to the old
        back[n:free, n:free] = root = torch.linalg.cholesky(covariance[n:, n:])
        back[:n, n:free] = covariance[:n, n:] @ root.inverse().T
        covariance = covariance[:n, :n] - back[:n, n:free] @ back[:n, n:free].T
        if factors.relative:  # a change that all columns share is one of depth
            back[-1, :free] = -(loadings[:, :free] @ back[:free, :free]).sort(0).values[len(loadings) // 2]
        loadings[:, :h] = loadings[:, :h] @ back
        return replace(
            self,
            factors=replace(factors, loadings=loadings.to(self.modes)),
            modes=(modes @ back.inverse().T).to(self.modes),
            means=means.to(self.modes),
            covariance=covariance.to(self.modes),
        )

    def with_effects(self, change: Tensor) -> Self:
        """With this (c, d) change in the covariates' loadings."""
        loadings = self.factors.loadings + pad(change.T, (self.factors.hidden, 1))
        return replace(self, factors=replace(self.factors, loadings=loadings))

    def with_hidden(self, code: Tensor, background: Tensor, modes: Tensor) -> Self:
        """With these (d, n) and (d, k) loadings, and these (N, n + k) values, in place of those that are free."""
        old, n = self.factors, code.shape[1]
        loadings = torch.cat([code, background, old.loadings[:, old.free :]], 1)
        return replace(
            self,
            factors=replace(old, loadings=loadings, n=n, backgrounds=background.shape[1]),
            modes=torch.cat([modes, self.modes[:, old.free :]], 1),
            means=modes.new_zeros(len(self.means), n),
            covariance=torch.eye(n).to(modes),
        )


def leverages(factors: Factors, sums: Sums) -> Tensor:
    """(d,): the sum over rows of the share of a value's noise that the row's hidden values take up."""
    return (_spread(factors, sums) * factors.loadings)[:, : factors.hidden].sum(1)


def _totals(table: Table) -> tuple[Tensor, Tensor]:
    """Of each column's values, and of the sizes of the rows that have one."""
    totals, sizes = (table.known.new_zeros(len(table.centre)) for _ in range(2))
    for chunk in table.chunks():
        totals += chunk.x.nansum(0)
        sizes += chunk.known[:, -1].exp() @ (~chunk.x.isnan()).to(sizes)
    return totals, sizes


def _spread(factors: Factors, sums: Sums) -> Tensor:
    """(d, p): Σ w Cov(f, signal)."""
    (_, p), h = factors.loadings.shape, factors.hidden
    parts = zip(sums.second.split(COLUMNS_AT_ONCE), factors.loadings.split(COLUMNS_AT_ONCE), strict=True)
    return torch.cat([(symmetric(a, p)[..., :h] @ b[:, :h, None])[..., 0] for a, b in parts]) - sums.at_modes


def _slopes(inputs: Tensor, outputs: Tensor) -> Tensor:
    """By least squares."""
    return torch.linalg.pinv(inputs.T @ inputs, rtol=1e-10, hermitian=True) @ (inputs.T @ outputs)


def _scales(loadings: Tensor) -> Tensor:
    """(p,): those of the priors. Loadings that are still 0 get a broad one."""
    sizes = loadings.abs().mean(0)
    return torch.where(sizes > 0, sizes.clamp(min=LEAST_SCALE), 1)


def _regress(
    factors: Factors, scales: Tensor, loadings: Tensor, second: Tensor, slope: Tensor
) -> tuple[Tensor, Tensor]:
    """One of Newton's steps for some columns, with each t prior as the normal that EM takes for it."""
    information, loadings = symmetric(second, loadings.shape[1]).double(), loadings.double()
    precisions = (FREEDOM + 1) / (FREEDOM * scales.square() + loadings.square())
    precisions[:, -1], depth = BROAD**-2, slice(factors.free, factors.hidden)
    slope = slope - precisions * loadings
    precisions[:, depth] = FIXED_PRECISION
    covariance = (information + precisions.diag_embed()).inverse()
    step = (covariance @ slope[..., None])[..., 0]
    step[:, depth] = 0
    share = (LONGEST_STEP / step.abs().amax(1, keepdim=True)).clamp(max=1)
    return loadings + share * step, covariance[:, : factors.free].float()
