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

BATCH = 512  # rows over all environments; a budget
BATCH_VALUES = 160_000  # a budget, by which many columns make a batch smaller
LEAST_BATCH = 16  # rows an environment
HELD_OUT_BATCHES = 6  # a budget
# The KL term is annealed from this, or the decoder explains a weak latent as correlated noise.
FIRST_KL_WEIGHT = 0.5
JITTER = 0.1  # of the first codes, in standard deviations over all rows


@dataclass(frozen=True)
class Problem:
    """The rows as they were measured, and the encoder's features of each. A batch is (E, rows) places among them."""

    rows: Rows
    features: Tensor

    @property
    def _batch_size(self) -> int:
        return max(LEAST_BATCH, min(BATCH, BATCH_VALUES // self.rows.values.shape[1]) // len(self.rows.sizes))

    @cached_property
    def _places(self) -> Rows:
        return replace(self.rows, values=torch.arange(len(self.features), device=self.features.device))

    @cached_property
    def _training(self) -> Rows:
        return self._places[~self.rows.held_out]

    @cached_property
    def _check(self) -> tuple[Tensor, Tensor]:
        """Held-out rows, and the normal values that their codes are always drawn with."""
        batch = self._places[self.rows.held_out].batch(HELD_OUT_BATCHES * self._batch_size)
        return batch, torch.randn(*batch.shape, self.features.shape[1]).to(self.features)

    def _spread(self, model: Variational) -> Tensor:
        """Each standardised column's standard deviation within environments."""
        x = model.standardise(self.rows.values[self._check[0]]).float()
        variances = (x - x.nanmean(1, keepdim=True)).square().nanmean((0, 1)) * x.shape[1] / (x.shape[1] - 1)
        return variances.nan_to_num(1).sqrt().clamp(min=0.01)

    def imitate(self, model: Variational, stage: Stage) -> None:
        """Fit the instruments and the guide to the first codes, so that the ascent does not set out from a plane."""
        n = model.encoder.n

        def log_density(batch: Tensor, normal: Tensor) -> Tensor:
            features = self.features[batch]
            codes = features[..., :n] + JITTER * normal[..., :n]
            fit = model.log_likelihood(self.rows.values[batch], model.instruments.signal(codes))
            return fit + model.encoder(features, _labels(batch)).log_prob(codes)

        def loss() -> Tensor:
            return -log_density(*self._batch(n)).mean()

        train(model, loss, lambda: -_robust(log_density(*self._check)).mean(), stage)

    def ascend(self, model: Variational, prior: CodePrior, stage: Stage, ramp: int = 0) -> Tensor:
        """Train all that is not frozen. Return the (E, rows) ELBO of held-out rows.

        Over the first ``ramp`` steps the weight of the guide's divergence from the prior rises to 1.
        """
        sizes = self._training.sizes
        total, spread = int(sizes.sum()), self._spread(model)
        prices = chain(np.linspace(FIRST_KL_WEIGHT, 1, ramp).tolist(), repeat(1.0))

        def loss() -> Tensor:
            batch, normal = self._batch(model.encoder.n)
            elbo, codes, bends = self._elbo(model, prior, batch, normal, next(prices))
            # The guide for an unknown environment learns the mixture of those for the known ones.
            elbo = elbo + model.encoder(self.features[batch]).log_prob(codes.detach()).mean(0)
            bend = bend_penalty(bends.square().mean((0, 1, 2)) / spread.square(), total)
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

    def _batch(self, n: int) -> tuple[Tensor, Tensor]:
        """Training rows, and n normal values for each."""
        batch = self._training.batch(self._batch_size)
        return batch, self.features.new_empty(*batch.shape, n).normal_()

    def _elbo(
        self, model: Variational, prior: CodePrior, batch: Tensor, normal: Tensor, price: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's ELBO, the codes drawn, and the network's part of their signal."""
        guide = model.encoder(self.features[batch], _labels(batch))
        step = (guide.scale_tril * normal[..., None, : model.encoder.n]).sum(-1)
        # A mirrored pair cancels most of the gradient's noise.
        codes = guide.mean + torch.stack([step, -step])
        bends = model.instruments.network(codes)
        fit = model.log_likelihood(self.rows.values[batch], model.instruments.straight(codes) + bends)
        divergence = -prior.log_prob(codes).mean(0) - guide.entropy()
        return fit.mean(0) - price * divergence, codes, bends


def _labels(batch: Tensor) -> Tensor:
    return torch.arange(len(batch), device=batch.device)[:, None]


def _robust(values: Tensor) -> Tensor:
    """Raise (E, rows) values that fall far short of their environment's median."""
    return values.maximum(median(values, 1) - 10 * ROW_LIMIT)
