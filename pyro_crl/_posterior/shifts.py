"""How far each environment's mean of each column lies from the control's, before any model of the experiments."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .._environments.records import Environments, Measured
from .._environments.shards import Values, for_each
from .._model.screen import Screen
from .fitted import Fitted

SIMULATED = 10_000  # rows an environment, where the fit has to stand in for them; a budget
PRIOR_ROWS = 4  # the weight of the control's variance, as the prior of an experiment's
ROUNDING = 1e-12  # a tolerance: the relative range of a column that is constant but for rounding
VALUES_AT_ONCE = 1 << 20  # bounds the memory of a pass over the rows

# (rows, d) each: values, what the covariates and the sizes alone would give, and the values as they were read.
Parts = Iterable[tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True)
class Shifts:
    """Each attribute is (E, d), or (d,) for the pooled controls.

    Attributes:
        means: in the control's standard deviations; for counts, the ratio to the control's at equal sizes.
        variances: of those means. For counts it is that of the logarithm, were the ratio 1. Without values it is inf.
        unit_variances, unit_covariances: of the relative error in the control's standard deviation, and of that with
            the error in its mean. They are 0 for counts.
        levels: the control's mean count. It is used only for counts.
        spreads: the control's standard deviation. A column that is constant in the control has that within all
            environments, and one that is constant in each has that between them.
    """

    means: np.ndarray
    variances: np.ndarray
    control_variances: np.ndarray
    unit_variances: np.ndarray
    unit_covariances: np.ndarray
    counts: bool
    levels: np.ndarray
    spreads: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, fitted: Fitted, data: Environments, design_effects: np.ndarray) -> Self:
        """Without a control, rows that the fit simulates stand in for one of the median size."""
        sums = np.stack(for_each(data.values, partial(_observed, fitted), data.known), 1)
        rows = float(np.median([len(x) for x in data.values]))
        control = sums[:, list(data.controls)].sum(1) if data.controls else _simulated(fitted, None, rows)
        found, controls = cls._between(sums, control, data.columns.counts), list(data.controls)
        usual = (
            np.average(design_effects[controls], weights=[len(data.values[e]) for e in controls])
            if controls
            else 1
        )
        return replace(
            found,
            variances=found.variances * design_effects[:, None],
            control_variances=found.control_variances * usual,
        )

    @classmethod
    @torch.no_grad()
    def simulated(cls, fitted: Fitted, sizes: list[int], control: int | None) -> Self:
        """For a fit of continuous columns whose rows are not at hand."""
        sums = np.stack([_simulated(fitted, e, rows) for e, rows in enumerate(sizes)], 1)
        usual = _simulated(fitted, None, float(np.median(sizes))) if control is None else sums[:, control]
        return cls._between(sums, usual, False)

    @classmethod
    def _between(cls, sums: np.ndarray, control: np.ndarray, counts: bool) -> Self:
        (rows, total, expected, squares), (_, usual_total, usual_expected) = sums[:4], control[:3]
        with np.errstate(divide="ignore", invalid="ignore"):
            spread = np.select(
                [control[-1] > 0, sums[-1].sum(0) > 0],
                [np.sqrt(control[3] / control[0]), np.sqrt(squares.sum(0) / rows.sum(0))],
                np.ptp(np.nan_to_num(total / rows), axis=0),
            )
            spread = np.where(spread > 0, spread, np.inf)
            if counts:
                # One more row with Poisson's variance keeps the dispersion of a column of zeros at 1.
                level = (usual_total + 0.5) / usual_expected
                dispersion, own = (squares + 1) / (total + 1), (control[3] + 1) / (usual_total + 1)
                means, variances = (
                    total / expected / level,
                    np.maximum(dispersion, own).clip(min=1) / expected / level,
                )
                usual = np.maximum(own, 1) / (usual_total + 0.5)
            else:
                means = (total / rows - usual_total / control[0]) / spread
                variances = (squares / spread**2 + PRIOR_ROWS) / (rows - 1 + PRIOR_ROWS) / rows
                usual = 1 / control[0]
            skewness, kurtosis = (
                control[k + 1] / control[0] / (control[3] / control[0]) ** (k / 2) for k in (3, 4)
            )
            units = np.nan_to_num([(kurtosis - 1) / 4, skewness / 2] / control[0], posinf=0, neginf=0) * (
                (control[-1] > 0) & (not counts)
            )
        known = np.isfinite(means + variances + usual)
        return cls(
            np.where(known, means, counts),
            np.where(known, variances + 1e-12, np.inf),
            np.nan_to_num(usual, posinf=1),
            units[0].clip(min=0),
            units[1],
            counts,
            np.nan_to_num((usual_total + 0.5) / control[0], posinf=0),
            spread,
        )


@torch.no_grad()
def _observed(fitted: Fitted, values: Values, beside: np.ndarray) -> np.ndarray:
    """The sums over one environment's rows."""
    parts = (map(torch.from_numpy, part) for part in Measured(values, beside))
    return _sums((*_adjusted(fitted, x, known), x) for x, known in parts)


def _adjusted(fitted: Fitted, x: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Counts with their expectation in an average control; or continuous values less the covariates' part, with 1."""
    observation = fitted.model._observation
    if not isinstance(observation, Screen):
        return observation.prepared(x, known)[:, : x.shape[1]], torch.ones_like(x)
    readout = observation.reduction
    usual = readout.readings(
        readout.signal(x.new_zeros(len(x), len(readout.surface.weights)), known, 0.0)
    ).mean
    return (x, usual) if readout.counts else (x - usual, torch.ones_like(x))


def _sums(parts: Parts) -> np.ndarray:
    """(7, d): the number of values, their total, that of their expectations, powers 2 to 4 of their residuals, and
    whether they vary as they were read.

    The residuals are from the expectations, scaled to the total.
    """
    sums, origin = torch.zeros((), dtype=torch.float64), None
    low, high = torch.tensor(torch.inf), torch.tensor(-torch.inf)
    for x, expected, read in parts:
        if len(x):
            low, high = (
                low.minimum(read.nan_to_num(torch.inf).amin(0)),
                high.maximum(read.nan_to_num(-torch.inf).amax(0)),
            )
            expected, seen = expected * ~x.isnan(), ~x.isnan()
            origin = (x.nansum(0) / expected.sum(0)).nan_to_num() if origin is None else origin
            x = (x - origin * expected).nan_to_num()
            each = seen, x, expected, x * x, x * expected, expected * expected, x**3, x**4
            sums = sums + torch.stack([values.sum(0) for values in each])
    assert origin is not None
    rows, total, expected, squares, products, weights, *higher = sums
    level = (total / expected).nan_to_num()
    residuals = (squares - 2 * level * products + level**2 * weights).clamp(min=0)
    return torch.stack(
        [rows, total + origin * expected, expected, residuals, *higher, high - low > ROUNDING * high.abs()]
    ).numpy()


def _simulated(fitted: Fitted, environment: int | None, rows: float) -> np.ndarray:
    """As many rows would give, with less chance in them."""
    d = fitted.model._observation.n_columns
    count = min(SIMULATED, 16 * VALUES_AT_ONCE // d)
    latents = fitted.draw(count, environment).split(VALUES_AT_ONCE // d)
    x = torch.cat([fitted.measure(z, environment) for z in latents])
    x = x.clamp(*x.nanquantile(x.new_tensor([0.001, 0.999]), 0))  # a flow's inverse has wild tails
    return _sums([(x, torch.ones_like(x), x)]) * rows / count
