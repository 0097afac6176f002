"""Each experiment of a screen on its own, given the usual mechanisms: its intervention, and which rows escaped it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.column_laws import ColumnLaw
from ..._model.escapes import ESCAPE_SCALE, log_odds_of
from ..._model.factors import DIRECT_SCALE
from ..._model.linear import OFFSET_SCALE

STEPS, TOLERANCE = 150, 2e-4  # a budget of EM, and the change in a probability or an effect at which it ends
PRIOR_ROWS = 4.0  # the weight of the usual scale, as the prior of a target's


@dataclass(frozen=True)
class Measurements:
    """Of one experiment's rows, in float64.

    Attributes:
        latents: (rows, n) estimates, in units in which the usual residuals are standard normal.
        errors: (rows, n, n), their covariances.
        values, signals: (rows, J), of the columns that it acts on directly. The signals are the usual ones.
    """

    latents: Tensor
    errors: Tensor
    law: ColumnLaw
    values: Tensor
    signals: Tensor
    dispersion: Tensor


@dataclass(frozen=True)
class Intervention:
    """The posterior mode, under one set of S targets.

    Attributes:
        means, scales: (S,).
        direct: (J,).
        escapes: the log-odds, in units of their prior.
        perturbed: (rows,) probabilities.
    """

    means: Tensor
    scales: Tensor
    direct: Tensor
    escapes: Tensor
    perturbed: Tensor

    @classmethod
    def of(cls, rows: Measurements, weights: Tensor, targeted: Tensor) -> Self:
        """For (n, n) weights with a row for each effect, and (n,) booleans."""
        effects = total_effects(weights, targeted)
        along, others = effects[:, targeted], effects[:, ~targeted]
        # Given its targets' values t, a row has the log-density  constant + slope·t − ½ t·information·t.
        constant, precision = _normal(rows.latents, others @ others.T + rows.errors)
        information, slope = along.T @ precision @ along, (rows.latents[:, None] @ precision @ along)[:, 0]
        usual = total_effects(weights, targeted & False)
        constant = constant - _normal(rows.latents, usual @ usual.T + rows.errors)[0]
        constant = constant - rows.law.log_prob(rows.values, rows.signals, rows.dispersion).sum(1)

        escapes, direct = slope.new_zeros(()), torch.zeros_like(rows.dispersion)
        perturbed = torch.ones_like(constant) * (-log_odds_of(escapes)).sigmoid()
        means = torch.linalg.solve(information.sum(0), slope.sum(0)) / perturbed[0]
        variances = torch.ones_like(means)
        for _ in range(STEPS if len(means) + len(direct) else 0):
            found = rows.law.derivatives(rows.values, rows.signals + direct, rows.dispersion)
            step = rows.law.step(
                perturbed @ found.score - direct / DIRECT_SCALE**2,
                perturbed @ found.information + DIRECT_SCALE**-2,
            )
            direct = direct + step

            covariance = (information + variances.reciprocal().diag()).inverse()
            natural = slope + means / variances
            expected = (covariance @ natural[..., None])[..., 0]
            gain = (
                (natural * expected).sum(1)
                + covariance.logdet()
                - (means.square() / variances + variances.log()).sum()
            )
            log_ratio = (
                constant
                + gain / 2
                + rows.law.log_prob(rows.values, rows.signals + direct, rows.dispersion).sum(1)
            )
            before, perturbed = perturbed, (log_ratio - log_odds_of(escapes)).sigmoid()

            # The mean takes Newton's step, with the targets' values integrated out, as EM's is slow under large errors.
            known = (
                perturbed @ (1 - covariance.diagonal(dim1=1, dim2=2) / variances) / variances
                + OFFSET_SCALE**-2
            )
            spread = perturbed @ ((expected - means).square() + covariance.diagonal(dim1=1, dim2=2))
            means = means + (perturbed @ (expected - means) / variances - means / OFFSET_SCALE**2) / known
            variances = (spread + PRIOR_ROWS) / (perturbed.sum() + PRIOR_ROWS)
            share = log_odds_of(escapes).sigmoid()
            pull = ESCAPE_SCALE * (1 - perturbed - share).sum() - escapes
            escapes = escapes + (pull / (ESCAPE_SCALE**2 * len(perturbed) * share * (1 - share) + 1)).clamp(
                -1, 1
            )
            if torch.cat([perturbed - before, step]).abs().max() < TOLERANCE:
                break
        return cls(means, variances.sqrt(), direct, escapes, perturbed * bool(len(means) + len(direct)))

    def scatter(self, rows: Measurements, weights: Tensor, targeted: Tensor) -> Tensor:
        """The sum of E[u uᵀ] over the rows that did not escape, where u is the true latents followed by a 1."""
        effects, shares = (
            total_effects(weights, targeted),
            self.perturbed if targeted.any() else self.perturbed**0,
        )
        mean, root = (
            effects[:, targeted] @ self.means,
            effects * torch.ones_like(effects.diagonal()).masked_scatter(targeted, self.scales),
        )
        gain = torch.linalg.solve(root @ root.T + rows.errors, root @ root.T).mT
        u = pad(mean + (gain @ (rows.latents - mean)[..., None])[..., 0], (0, 1), value=1.0)
        return (u * shares[:, None]).T @ u + pad(torch.tensordot(shares, gain @ rows.errors, 1), (0, 1, 0, 1))


def total_effects(weights: Tensor, targeted: Tensor) -> Tensor:
    """(n, n), with a column for each residual or target."""
    return (torch.eye(len(weights)).to(weights) - weights * ~targeted[:, None]).inverse()


def _normal(values: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
    """The centred log-density, but for its constant; and the precisions."""
    precisions = covariances.inverse()
    return (precisions.logdet() - (values[:, None] @ precisions @ values[..., None])[:, 0, 0]) / 2, precisions
