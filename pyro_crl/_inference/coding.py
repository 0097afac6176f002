"""From the user's d columns to n coordinates a row, with or without measurement noise."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from .._model.noisy import Variational
from .._model.reduction import Reduction
from .clean import dequantised
from .effort import Stages
from .layout import Layout
from .noise.codes import fit_codes
from .noise.decision import has_noise
from .reduce import fit_reduction, polished
from .rows import Rows


@dataclass(frozen=True)
class Coding:
    reduction: Reduction | Variational
    rows: Rows  # those that the flows are fitted to
    exact: Rows  # those that the user's latents come from
    measured: int  # how many of the n directions the rows tell anything of


def encode(
    given: Rows, noise: bool | Literal["auto"], layout: Layout, n_is_given: bool, stages: Stages
) -> Coding:
    rough = cache(lambda: fit_reduction(given, layout.n, stages.probe))
    if has_noise(given, layout.n, rough) if noise == "auto" else noise:
        return Coding(*fit_codes(given, layout, n_is_given, stages))
    reduction = polished(rough(), given, stages.reduction)
    return Coding(reduction, _encoded(dequantised(given), reduction), _encoded(given, reduction), layout.n)


def _encoded(rows: Rows, reduction: Reduction) -> Rows:
    return replace(rows, values=reduction.encode(reduction.standardise(rows.values)).float())
