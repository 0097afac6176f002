"""The seam between noisy instruments and the evidence: an unbiased estimate of each row's code, and its error.

From the guide's proposal m, one step of Fisher scoring on log p(x | code) gives

    m + (Jᵀ Ψ⁻¹ J)⁻¹ Jᵀ Ψ⁻¹ (x − f(m))

with J the slope of the signal f, and Ψ the covariance of the noise. Unlike an expected or a drawn code, that owes
nothing to the prior that the guide was trained under. It is the true code plus an error, whose covariance the evidence
integrates out. A column's bend counts as further noise, so that the estimate rests on the straightest columns.
Under a user's law, x − f(m) is the working residual of a generalised linear model, and Ψ⁻¹ its Fisher information.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ...._model.instruments import Instruments
from ...._model.noisy import Variational
from ...rows import Rows
from .bends import Bends

SAMPLE, SAMPLE_VALUES = 16_384, 1 << 23  # budgets: the rows, and the values, on which bends are measured
VALUES_AT_ONCE = 1 << 19  # bounds the memory of a pass over the columns
DIFFERENCE_STEP = 0.01  # a tolerance: of the central differences, in standard deviations of the codes
# A tolerance: the share of the usual information that a row is granted where its signal is flat.
DAMPING = 0.05


@dataclass(frozen=True)
class Estimates:
    codes: Rows
    error: Tensor  # (n, n), its covariance
    bends: Bends

    @classmethod
    @torch.no_grad()
    def of(cls, model: Variational, rows: Rows, drawn: Rows) -> Self:
        """``drawn`` has a draw of each row's code, from whose signal the row differs as by noise."""
        instruments, count, d = model.instruments, len(rows.values), len(model.mean)
        sample = drawn.sample(min(SAMPLE, SAMPLE_VALUES // d)).double()
        law = instruments.readings(instruments.signal(sample))
        scales = law.scale.square().mean((0, 1)).sqrt()
        shared = scales[:, None] * law.shared
        bends = Bends.of(
            sample.flatten(0, 1), law.signal.flatten(0, 1), scales.square() + shared.square().sum(1), count
        )
        own, seen = scales.square() + bends.squares, _reliability(model, rows, drawn)
        usual = bends.slopes.T @ _weighted(bends.slopes, 1 / own, shared)

        codes, errors, doubts, uneven = [], [], [], bool(rows.values.isnan().any()) or not model.even
        size = max(1, VALUES_AT_ONCE // d)
        parts = zip(rows.by_environment(rows.values.T), drawn.by_environment(drawn.values.T), strict=True)
        for clamped, (values, draws) in zip(instruments.clamped, parts, strict=True):
            for x, draw in zip(values.T.split(size), draws.T.split(size), strict=True):
                proposal = model.guide(x).mean
                signals = instruments.signal(proposal), instruments.signal(draw.double())
                # Along a direction that the rows barely show, the network's own slope is arbitrary.
                slopes = bends.slopes + (_slopes(instruments, proposal) - bends.slopes) @ seen
                precisions = (~clamped & ~x[:, :d].isnan() if uneven else ~clamped) / own
                weighted, efficiency = (
                    _weighted(slopes, precisions, shared).mT,
                    model.efficiency(signals[0], x),
                )
                residuals = torch.stack([model.residuals(x, signal) for signal in signals], -1)
                information = (weighted @ (efficiency[..., None] * slopes)).lerp(usual, DAMPING)
                steps = torch.linalg.solve(information, weighted @ residuals)
                codes.append(proposal + steps[..., 0])
                errors.append(steps[..., 1])
                if uneven:
                    flat = bends.slopes.T @ _weighted(bends.slopes, precisions * efficiency, shared)
                    doubts.append(flat.lerp(usual, DAMPING).inverse())
        error = torch.cat(errors).T @ torch.cat(errors) / count
        differences = _differences(torch.cat(doubts), error) if uneven else None
        return cls(replace(rows, values=torch.cat(codes).float(), errors=differences), error, bends)


def _differences(expected: Tensor, error: Tensor) -> Tensor:
    """Of the rows' (N, n, n) expected errors from their mean, once that is scaled to the error that was measured."""
    scaling = torch.linalg.cholesky(error) @ torch.linalg.cholesky(expected.mean(0)).inverse()
    return (scaling @ expected @ scaling.T - error).float()


def _reliability(model: Variational, rows: Rows, drawn: Rows) -> Tensor:
    """The (n, n) slope of a row's expected code in its true one, within environments."""
    expected = model.guide(rows.values, rows.environment).mean

    def scatter(codes: Tensor) -> Tensor:
        centred = torch.cat([x - x.mean(1, keepdim=True) for x in rows.by_environment(codes.double().T)], 1)
        return centred @ centred.T

    return scatter(expected) @ scatter(drawn.values).inverse()


def _slopes(instruments: Instruments, codes: Tensor) -> Tensor:
    """(rows, d, n)."""
    steps = DIFFERENCE_STEP * torch.eye(codes.shape[1]).to(codes)
    rises = instruments.signal(codes[:, None] + steps) - instruments.signal(codes[:, None] - steps)
    return rises.mT / (2 * DIFFERENCE_STEP)


def _weighted(values: Tensor, precisions: Tensor, shared: Tensor) -> Tensor:
    """Ψ⁻¹ times (..., d, n) values, by Woodbury's identity for Ψ = diag(1 / precisions) + shared sharedᵀ."""
    scaled = precisions[..., None] * shared
    inner = shared.T @ scaled + torch.eye(shared.shape[1]).to(shared)
    return precisions[..., None] * values - scaled @ (torch.linalg.solve(inner, scaled.mT) @ values)
