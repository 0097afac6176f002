"""The ELBO of noisy rows under a prior that needs no graph, and its ascent."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor, nn

from ...._model.noisy import Variational
from ...rows import Rows
from ...training import ROW_LIMIT, Stage, median, train
from .bends import bend_penalty
from .prior import CodePrior

BATCH = 512  # rows over all environments
VALUES = 160_000  # in a batch, which many columns thus make smaller
LEAST = 16  # rows an environment
CHECKED = 6  # batches of held-out rows
FIRST_PRICE = 0.5  # the weight of the guide's divergence at the start of a ramp
JITTER = 0.1  # of the first codes, in standard deviations over all rows


@dataclass(frozen=True)
class Problem:
    """Standardised rows. ``table`` has the encoder's features beside them, so that one draw serves both."""

    table: Rows
    d: int

    @classmethod
    def of(cls, model: Variational, rows: Rows, missing: Tensor) -> "Problem":
        values = torch.cat(
            [rows.values.masked_fill(missing, torch.nan), model.encoder.features(rows.values)], 1
        )
        return cls(replace(rows, values=values), rows.values.shape[1])

    @property
    def features(self) -> Tensor:
        return self.table.values[:, self.d :]

    @property
    def _batch_size(self) -> int:
        return max(LEAST, min(BATCH, VALUES // self.d) // len(self.table.sizes))

    @cached_property
    def _training(self) -> Rows:
        places = torch.arange(len(self.table.values), device=self.table.values.device)
        return replace(self.table, values=places)[~self.table.held_out]

    @cached_property
    def _check(self) -> tuple[Tensor, Tensor]:
        """Held-out rows, and the normal values that their codes are always drawn with."""
        rows = self.table[self.table.held_out].batch(CHECKED * self._batch_size)
        return rows, torch.randn(1, *rows.shape[:2], self.features.shape[1]).to(rows)

    @cached_property
    def _spread(self) -> Tensor:
        """Each column's standard deviation within environments."""
        x = self._check[0][..., : self.d]
        variances = (x - x.nanmean(1, keepdim=True)).square().nanmean((0, 1)) * x.shape[1] / (x.shape[1] - 1)
        return variances.nan_to_num(1).sqrt().clamp(min=0.01)

    def imitate(self, model: Variational, stage: Stage) -> None:
        """Fit the instruments and the guide to the first codes, so that the ascent does not set out from a plane."""
        n = model.encoder.n

        def log_density(rows: Tensor, normal: Tensor) -> Tensor:
            x, features = rows.tensor_split([self.d], -1)
            codes = features[..., :n] + JITTER * normal[0, ..., :n]
            readings = model.instruments.readings(model.instruments.signal(codes))
            return readings.log_prob(x) + model.encoder(features, _labels(rows)).log_prob(codes)

        def loss() -> Tensor:
            rows = self._batch()
            return -log_density(rows, torch.randn_like(rows[None, ..., :n])).mean()

        train(model, loss, lambda: -_robust(log_density(*self._check)).mean(), stage)

    def ascend(self, model: Variational, prior: CodePrior, stage: Stage, ramp: int = 0) -> Tensor:
        """Train all that is not frozen. Return the (E, rows) ELBO of held-out rows.

        Over the first ``ramp`` steps the weight of the guide's divergence from the prior rises to 1.
        """
        sizes = self._training.sizes
        total, n = int(sizes.sum()), model.encoder.n
        prices = chain(np.linspace(FIRST_PRICE, 1, ramp).tolist(), repeat(1.0))

        def loss() -> Tensor:
            rows = self._batch()
            normal = torch.randn_like(rows[None, ..., :n])
            elbo, codes, bends = self._elbo(model, prior, rows, normal, next(prices))
            # The guide for an unknown environment learns the mixture of those for the known ones.
            elbo = elbo + model.encoder(rows[..., self.d :]).log_prob(codes.detach()).mean(0)
            bend = bend_penalty(bends.square().mean((0, 1, 2)) / self._spread.square(), total)
            weights = [*model.instruments.network.matrices, model.instruments.shared]
            penalty = (
                bend + (sum(each.square().sum() for each in weights) / 2 + prior.flow.penalty()[0]) / total
            )
            return penalty - elbo.mean(1) @ (sizes / total)

        @torch.no_grad()
        def held_out() -> Tensor:
            return _robust(self._elbo(model, prior, *self._check)[0])

        train(nn.ModuleList([model, prior]), loss, lambda: -held_out().mean(1) @ (sizes / total), stage)
        return held_out()

    def _batch(self) -> Tensor:
        return self.table.values[self._training.batch(self._batch_size)]

    def _elbo(
        self, model: Variational, prior: CodePrior, rows: Tensor, normal: Tensor, price: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's ELBO, the codes drawn, and the network's part of their signal."""
        x, features = rows.tensor_split([self.d], -1)
        guide = model.encoder(features, _labels(rows))
        step = (guide.scale_tril * normal[0, ..., None, : model.encoder.n]).sum(-1)
        # A mirrored pair cancels most of the gradient's noise.
        codes = guide.mean + torch.stack([step, -step])
        bends = model.instruments.network(codes)
        readings = model.instruments.readings(model.instruments.straight(codes) + bends)
        divergence = -prior.log_prob(codes).mean(0) - guide.entropy()
        return readings.log_prob(x).mean(0) - price * divergence, codes, bends


def _labels(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device)[:, None]


def _robust(values: Tensor) -> Tensor:
    """Raise (E, rows) values that fall far short of their environment's median."""
    return values.maximum(median(values, 1) - 10 * ROW_LIMIT)
