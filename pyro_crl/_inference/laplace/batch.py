"""The log-density of some rows under the saturated model, and each row's scores."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..._model.escapes import ESCAPE_SCALE, log_odds_of
from ..._model.flow import Flow, through
from ..._model.mixing import OUTLIER_MEAN, OUTLIER_SCALE, with_outliers
from ..._model.residual import Residual
from ..._model.terms import Terms
from .law import Law
from .parameters import Parameters

# Nats that a row loses where the map to its noise terms may not be invertible, even as an outlier. It stands for a
# density of 0, and is finite so that a line search can compare such points.
FOLD_PENALTY = 30.0


@dataclass(frozen=True)
class Unmixed:
    """The flow's output and log-determinant, for one environment's (rows, n) codes less an offset.

    ``errors`` are those of :class:`Rows`.
    """

    offset: Tensor
    codes: Tensor
    errors: Tensor | None
    y: Tensor
    log_det: Tensor


class Batch:
    """Some rows of one environment.

    Attributes:
        laws: the environment's own, and the usual one if rows may escape an intervention.
        shares: each row's chance of being no outlier.
        own: its chance of following the first law, if it is none.
        parts: for each law, its chance of following that.
    """

    def __init__(
        self,
        at: Parameters,
        frequencies: Tensor,
        terms: Terms,
        targeted: Tensor,
        maps: Tensor,
        escapes: Tensor,
        unmixed: Unmixed,
        rows: slice,
    ) -> None:
        y = unmixed.y[rows]
        self.unmixed, self.rows, self.outliers, self.maps = unmixed, rows, at.outliers.to(y), maps.to(y)
        self.layer, self.escapes = Residual(at.residual.to(y), frequencies.to(y), y), escapes.to(y)
        errors = None if unmixed.errors is None else unmixed.errors[rows]
        law = Law(self.layer.latents, self.maps[0], errors, at.tails.to(y), terms, at.curves.to(y), targeted)
        self.laws, log_shares = [law], [y.new_zeros(())]
        if len(escapes) and targeted.any():
            self.laws.append(replace(law, maps=self.maps[1], targeted=targeted & False))
            log_shares = [logsigmoid(sign * log_odds_of(self.escapes)) for sign in (-1, 1)]

        densities, feedbacks, improper = zip(*(law.density() for law in self.laws), strict=True)
        folded = self.layer.folds() | improper[0] | improper[-1]
        log_det = [torch.where(folded, -FOLD_PENALTY, self.layer.log_det() + each) for each in feedbacks]
        joint = torch.stack([a + b + c for a, b, c in zip(densities, log_det, log_shares, strict=True)])
        density = joint.logsumexp(0) + unmixed.log_det[rows]
        ordinary, outlying = with_outliers(density, unmixed.codes[rows], self.outliers)
        self.shares = (ordinary - outlying).sigmoid()
        each = joint.softmax(0).nan_to_num(0)
        self.own, self.parts = each[0], self.shares * each
        self.log_likelihood = (ordinary.logaddexp(outlying) - FOLD_PENALTY * folded).double().sum()

    def in_mechanisms(self) -> tuple[Tensor, ...]:
        """Each row's scores in the maps, the latents, the tails and the terms' coefficients."""
        in_maps, *rest = zip(
            *(law.scores(part) for law, part in zip(self.laws, self.parts, strict=True)), strict=True
        )
        idle = [torch.zeros_like(in_maps[0])] * (len(self.maps) - len(in_maps))
        return torch.stack([*in_maps, *idle], 1), *(sum(each[1:], each[0]) for each in rest)

    def in_outliers(self) -> Tensor:
        """(rows, 1)."""
        usual = (OUTLIER_MEAN + OUTLIER_SCALE * self.outliers).sigmoid()
        return OUTLIER_SCALE * (1 - self.shares[:, None] - usual)

    def scores(self, stride: int, flow: Flow | None) -> tuple[Tensor, Tensor]:
        """Their sum, and one row's in ``stride``.

        They are in the maps, the offset, the escapes, Θ, the tails, the outliers and the terms.
        """
        in_maps, in_latents, tails, curves = self.in_mechanisms()
        shares, some = self.shares[:, None], slice(None, None, stride)
        summed, residual, in_y = self.layer.scores(in_latents, self.shares, some)
        offset = torch.zeros_like(in_y) if flow is None else self._in_offset(flow, in_y)
        escapes = self.parts[-1, :, None] - shares * log_odds_of(self.escapes).sigmoid()
        first = torch.cat([in_maps.flatten(1), offset, ESCAPE_SCALE * escapes * (len(self.laws) - 1)], 1)
        last = torch.cat([tails, self.in_outliers(), curves.flatten(1)], 1)
        return (
            torch.cat([first.sum(0), summed.flatten(), last.sum(0)]),
            torch.cat([first[some], residual.flatten(1), last[some]], 1),
        )

    @torch.enable_grad()
    def _in_offset(self, flow: Flow, in_y: Tensor) -> Tensor:
        codes = (self.unmixed.codes[self.rows] - self.unmixed.offset.to(in_y)).requires_grad_()
        return -torch.autograd.grad(through(flow, codes), codes, [in_y, self.shares])[0]
