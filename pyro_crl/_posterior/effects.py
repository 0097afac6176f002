"""The posterior of what each experiment did to each column's mean, given the fit's targets and latents.

    effect = strength · response + departure + direct effect

The experiments on one latent share a response, and an experiment's strength is how far it moved that latent. Without
a target only the direct effect is left, which is 0 for nearly all columns. For counts this holds of the logarithm.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit, logit, ndtr, softmax

from .shifts import Shifts

INTERVAL = (0.05, 0.95)
# The estimate and its interval. A mean would often lie outside that, as most of the mass can be at exactly 0.
QUANTILES = (0.5, *INTERVAL)
# The prior's scales of a departure from the line, as a share of the effect. All are equally likely.
DEPARTURES = (0.01, 0.03, 0.06, 0.1, 0.2, 0.5, 1.0)
# The least such scale, in standard errors, so that a weak experiment need not follow its line.
LEAST_DEPARTURE = 0.25
RESPONSE_SCALE = (
    2.0  # of a response's prior, in root mean square responses. It is wider for a column that stands out
)
DIRECT_SCALE = 0.5  # of a direct effect's prior. It is wider for one that stands out
OWN_COLUMN = (
    0.5  # the prior probability that an experiment acts on a column of its own name, as a guide on its gene
)
MOST_DIRECT = 0.01  # that of any other direct effect is 1 / d, up to this
TARGET_TOLERANCE = 0.02  # the probability of a target under which an experiment is left off its line
MOST_ALONG_LINE = 0.7  # a tolerance: the share of a shift's error that may be one of strength
MOST_VARIANCE = 0.1  # a threshold: under it, a shift is near enough to normal to show how guides differ
STEPS, BISECTIONS = 5, 20  # budgets


@dataclass(frozen=True)
class Line:
    """The experiments that may share some targets, and the (G,) strength of each with the variance of its error."""

    members: np.ndarray
    probs: np.ndarray
    strengths: np.ndarray
    errors: np.ndarray

    @classmethod
    def each(
        cls, candidates: np.ndarray, probs: np.ndarray, latents: tuple[np.ndarray, ...], controls: list[int]
    ) -> list[Self]:
        """From (E, T, n) candidates and their probabilities. An experiment is on the line of its likeliest targets."""
        targeted = probs * candidates.any(2)
        best, chances = candidates[np.arange(len(probs)), targeted.argmax(1)], targeted.sum(1)
        usual, found = np.concatenate([latents[e] for e in controls or range(len(latents))]), []
        for targets in np.unique(best[chances > TARGET_TOLERANCE], axis=0) if best.size else ():
            members = np.flatnonzero((best == targets).all(1) & (chances > TARGET_TOLERANCE))
            moved = np.stack([latents[e].mean(0) - usual.mean(0) for e in members]) * targets
            axis = np.linalg.svd(moved, full_matrices=False)[2][0]
            errors = np.array([(latents[e] @ axis).var() / len(latents[e]) for e in members])
            found.append(cls(members, chances[members].clip(max=1), moved @ axis, errors + 1 / len(usual)))
        return found


def effects(shifts: Shifts, lines: list[Line], controls: list[int], namesakes: np.ndarray) -> np.ndarray:
    """(3, E, d): the median and the ends of the interval, in standard deviations or as log₂ fold changes.

    ``namesakes`` has the place of the column that shares each experiment's name, or −1.
    """
    idle = np.setdiff1d(
        np.arange(len(shifts.means)), [*controls, *(e for line in lines for e in line.members)]
    )
    shifts, found = _with_design_effect(shifts, idle), np.zeros((3, *shifts.means.shape), np.float32)
    d = shifts.means.shape[1]

    def log_odds(rows: np.ndarray | list[int]) -> np.ndarray:
        return np.asarray(
            logit(np.where(namesakes[rows, None] == np.arange(d), OWN_COLUMN, min(MOST_DIRECT, 1 / d)))
        )

    for e in idle:
        direct, factor = _direct(shifts, [e]), log_odds([e]) + _direct_evidence(shifts, [e], 0.0, 0.0)
        found[:, [e]] = _summary(shifts, [(expit(factor), *direct)])
    for line in lines:
        found[:, line.members] = _summary(shifts, _on_line(shifts, line, log_odds(line.members)))
    return found / (math.log(2) if shifts.counts else 1)


Part = tuple[np.ndarray, np.ndarray, np.ndarray]  # a normal's weight, mean and variance. What is left is at 0


def _with_design_effect(shifts: Shifts, idle: np.ndarray) -> Shifts:
    """Rows may be related, as clones of a cell are. Experiments without a target show by how much that adds."""
    variances = shifts.variances[idle] + shifts.control_variances
    squares = ((shifts.means[idle] - shifts.counts) ** 2 / variances)[variances < MOST_VARIANCE]
    ratio = max(1.0, float(np.median(np.r_[squares / 0.455, np.ones(30)])))  # 0.455 is the median of χ²₁
    return replace(shifts, variances=ratio * shifts.variances)


def _normal(
    shifts: Shifts, rows: np.ndarray | list[int], at: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The shifts and their variances. For counts these are the working values of a step of IRLS from ``at``."""
    means, variances = shifts.means[rows], shifts.variances[rows]
    return (at + means * np.exp(-at) - 1, variances * np.exp(-at)) if shifts.counts else (means, variances)


def _log_likelihood(shifts: Shifts, rows: np.ndarray | list[int], at: np.ndarray | float) -> np.ndarray:
    """Up to a constant. For counts it is the quasi-likelihood."""
    means, variances = shifts.means[rows], shifts.variances[rows]
    return (means * at - np.exp(at) if shifts.counts else -((means - at) ** 2) / 2) / variances


def _direct(shifts: Shifts, rows: np.ndarray | list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of each effect, were it a direct one."""
    means, variances = shifts.means[rows], shifts.variances[rows].clip(max=1e6)
    # A rise starts at its mode, from which the step can't overshoot. A fall has none if nothing was counted.
    start = np.log(np.maximum(means, (means + variances / 2) / (1 + variances / 2))) if shifts.counts else 0.0
    values, variances = _normal(shifts, rows, start)
    variances, prior = variances.clip(max=1e6) + shifts.control_variances, DIRECT_SCALE**2 + values**2
    return values * prior / (prior + variances), variances * prior / (prior + variances)


def _direct_evidence(
    shifts: Shifts, rows: np.ndarray | list[int], mean: np.ndarray | float, variance: np.ndarray | float
) -> np.ndarray:
    """The log Bayes factor of a direct effect, against an effect that is normal with this mean and variance."""
    (own, doubt), errors = _direct(shifts, rows), _normal(shifts, rows, mean)[1].clip(max=1e6)
    share = errors / (errors + variance + shifts.control_variances)
    gain = (_log_likelihood(shifts, rows, own) - _log_likelihood(shifts, rows, mean)) * share
    volume = np.log(doubt / (DIRECT_SCALE**2 + own**2) / share) / 2
    return gain + volume


def _on_line(shifts: Shifts, line: Line, log_odds: np.ndarray) -> list[Part]:
    rows, a, targeted = line.members, line.strengths[:, None], line.probs[:, None]
    mean, direct = np.zeros_like(shifts.means[rows]), np.zeros_like(shifts.means[rows])
    response, doubt = np.zeros(mean.shape[1]), np.full(mean.shape[1], np.inf)
    for step in range(STEPS):
        values, errors = _normal(shifts, rows, mean) if step else _direct(shifts, rows)
        errors = errors.clip(max=1e6)
        along = np.minimum(line.errors[:, None] * response**2, MOST_ALONG_LINE * errors)
        weights = targeted * (1 - direct) + 1e-9
        if not step:
            doubt = 1 / (weights * a**2 / errors).sum(0)
            response = doubt * (weights * a * values / errors).sum(0)
        typical = max(np.average(response**2, weights=1 / (doubt + np.median(doubt))), float(doubt.min()))
        prior = RESPONSE_SCALE**2 * (typical + response**2 * expit(response**2 / (doubt + typical) - 4))
        fits = [
            _Response.of(
                values,
                errors - along,
                share**2 * a**2 * (response**2 + typical) + LEAST_DEPARTURE**2 * errors,
                weights,
                a,
                prior,
                shifts,
            )
            for share in DEPARTURES
        ]
        fit = _Response.averaged(fits)
        response, doubt, mean = fit.response, fit.doubt, fit.mean.clip(-20, 20) if shifts.counts else fit.mean
        direct = expit(log_odds + _direct_evidence(shifts, rows, *fit.predicted))
    alone = expit(log_odds + _direct_evidence(shifts, rows, 0.0, 0.0))
    return [
        (targeted * (1 - direct), fit.mean, fit.variance + along),
        (targeted * direct + (1 - targeted) * alone, *_direct(shifts, rows)),
    ]


@dataclass(frozen=True)
class _Response:
    """The posterior under one scale of departures. The control's error is integrated out.

    Attributes:
        response, doubt: (d,), its mean and variance.
        mean, variance: (G, d), of the effects.
        predicted: likewise, from the other experiments alone.
    """

    response: np.ndarray
    doubt: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    predicted: tuple[np.ndarray, np.ndarray]
    log_evidence: float

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        errors: np.ndarray,
        departures: np.ndarray,
        weights: np.ndarray,
        a: np.ndarray,
        prior: np.ndarray,
        shifts: Shifts,
    ) -> Self:
        w, kept = weights / (errors + departures), departures / (errors + departures)
        # The precision and the natural mean of the response v and the control's error b.
        terms = np.stack([w * a * a, w * a, w, w * a * values, w * values])
        totals = (
            terms.sum(1, keepdims=True)
            + np.stack([1 / prior, 0 * prior, 1 / shifts.control_variances, 0 * prior, 0 * prior])[:, None]
        )

        def combination(
            sums: np.ndarray, of_v: np.ndarray | float, of_b: np.ndarray | float
        ) -> tuple[np.ndarray, np.ndarray]:
            vv, vb, bb, v, b = sums
            det = np.maximum(vv * bb - vb**2, 1e-12 * vv * bb)
            mean = (of_v * (bb * v - vb * b) + of_b * (vv * b - vb * v)) / det
            return mean, (of_v**2 * bb - 2 * of_v * of_b * vb + of_b**2 * vv) / det

        (response, doubt), (fitted, _) = combination(totals, 1.0, 0.0), combination(totals, a, 1.0)
        mean, variance = combination(totals, (1 - kept) * a, -kept)
        others, spread = combination(totals - terms, a, 0.0)
        volume = (weights * np.log(errors + departures)).sum() + np.log(
            totals[0] * totals[2] - totals[1] ** 2 + 1e-300
        ).sum()
        return cls(
            response[0],
            doubt[0],
            mean + kept * values,
            variance + kept * errors,
            (others.clip(-20, 20) if shifts.counts else others, spread + departures),
            -float((w * values * (values - fitted)).sum() + volume) / 2,
        )

    @classmethod
    def averaged(cls, fits: list[Self]) -> Self:
        """Over their posterior, as normals with the same two moments."""
        probs = softmax([fit.log_evidence for fit in fits])

        def moments(means: list[np.ndarray], variances: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            mean = np.tensordot(probs, means, 1)
            return mean, np.tensordot(probs, np.array(variances) + (np.array(means) - mean) ** 2, 1)

        return cls(
            *moments([fit.response for fit in fits], [fit.doubt for fit in fits]),
            *moments([fit.mean for fit in fits], [fit.variance for fit in fits]),
            moments(*([fit.predicted[k] for fit in fits] for k in range(2))),
            0.0,
        )


def _summary(shifts: Shifts, parts: list[Part]) -> np.ndarray:
    """The ``QUANTILES`` of a mixture of normals and 0, with the error of their unit added."""
    weights, means, variances = (np.stack(np.broadcast_arrays(*each)) for each in zip(*parts, strict=True))
    variances = np.maximum(
        variances / 4, variances + means * (means * shifts.unit_variances + 2 * shifts.unit_covariances)
    )
    found, live = np.zeros((3, *means.shape[1:])), weights.sum(0) > min(QUANTILES)
    weights, means, scales = weights[:, live], means[:, live], np.sqrt(variances[:, live])
    below, zero = (weights * ndtr(-means / scales)).sum(0), 1 - weights.sum(0)
    for k, share in enumerate(QUANTILES):
        low, high = np.minimum(0, (means - 5 * scales).min(0)), np.maximum(0, (means + 5 * scales).max(0))
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            short = (weights * ndtr((middle - means) / scales)).sum(0) + zero * (middle >= 0) < share
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        found[k, live] = np.select([share < below, share > below + zero], [low, high])
    return found
