"""From the user's d columns to n coordinates a row, with or without measurement noise."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ..._model.graphs import MAX_FULL
from ..._model.noisy import Variational
from ..._model.reduction import Reduction
from ..effort import Stages
from ..layout import Layout
from ..request import Request
from ..rows import Rows
from .clean import dequantised, excesses
from .missing import filled
from .noise.codes import NoisyStart, fit_codes
from .noise.decision import has_noise
from .noise.opening import opening
from .reduce import fit_reduction, polished


@dataclass(frozen=True)
class Coding:
    reduction: Reduction | Variational
    codes: Rows  # one for each row: with its ties broken, or under noise drawn
    noise: NoisyStart | None

    @property
    def reliabilities(self) -> Tensor:
        """Of the codes' n directions."""
        return torch.ones_like(self.codes.values[0]) if self.noise is None else self.noise.reliabilities


def encode(given: Rows, request: Request, layout: Layout, stages: Stages) -> Coding | None:
    """None if the rows have noise, and there are too many latents to model it."""
    assert request.clipping is not None
    rough = cache(lambda: fit_reduction(given, layout.n, stages.probe))
    if has_noise(given, layout.n, rough) if request.noise == "auto" else request.noise:
        if layout.n > MAX_FULL:
            return None
        n_is_given = request.knowledge.n_latents is not None
        whole = filled(given)
        model = opening(given, whole, layout.n, request.own_noise, request.clipping)
        return Coding(*fit_codes(model, as_read(model, given), whole, layout, n_is_given, stages))
    reduction = polished(rough(), given, stages.reduction)
    untied = dequantised(given)
    if given.values.shape[1] == layout.n:  # no further column makes up for one that clips
        untied = replace(untied, values=untied.values + excesses(given, request.clipping))
    return Coding(reduction, expected_codes(reduction, untied), None)


def as_read(reduction: Reduction | Variational, rows: Rows) -> Rows:
    """As the instruments take them: if they clip, each row is followed by its covariates, which move its limits."""
    if rows.covariates is None or isinstance(reduction, Reduction):
        return rows
    return replace(rows, values=reduction.prepared(rows.values, rows.covariates))


def expected_codes(reduction: Reduction | Variational, rows: Rows) -> Rows:
    """Those that a user's latents come from."""
    if isinstance(reduction, Variational):
        return replace(rows, values=reduction.guide(rows.values).mean.float())
    return replace(rows, values=reduction.encode(reduction.standardise(rows.values)).float())
