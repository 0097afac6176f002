"""Rows that escape their experiment's intervention, and follow the usual mechanisms."""

from collections.abc import Sequence
from copy import copy as shallow_copy
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

# The log-odds of escaping are normal in each experiment, so that the share is likely to be from 2% to 85%.
ESCAPE_MEAN, ESCAPE_SCALE = -1.0, 1.4
ANY_ESCAPES = 0.5  # the prior probability that rows escape at all. In a screen they always may


def log_odds_of(standard: Tensor) -> Tensor:
    """Of escaping, from their value in units of the prior."""
    return ESCAPE_MEAN + ESCAPE_SCALE * standard


class Escaping(dist.TorchDistribution):
    """Latents that are ``usual`` with these (..., rows) log-odds, and otherwise ``changed``."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}
    support = dist.constraints.real_vector

    def __init__(
        self, changed: dist.TorchDistribution, usual: dist.TorchDistribution, log_odds: Tensor
    ) -> None:
        self.changed, self.usual, self.log_odds = changed, usual, log_odds
        shape = torch.broadcast_shapes(changed.batch_shape, usual.batch_shape, log_odds.shape)
        super().__init__(shape, changed.event_shape, validate_args=False)

    def given(self, perturbed: Tensor) -> "Escaping":
        """The law of rows that are known to be perturbed, or not."""
        log_odds = torch.where(perturbed.bool(), -torch.inf, torch.inf).to(self.log_odds)
        return Escaping(self.changed.expand(self.batch_shape), self.usual, log_odds)

    def parts(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The log joint density with being perturbed, and with escaping."""
        return (
            self.changed.log_prob(value) + logsigmoid(-self.log_odds),
            self.usual.log_prob(value) + logsigmoid(self.log_odds),
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.logaddexp(*self.parts(value))

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape)
        changed, usual = (law.expand(self.batch_shape).sample(shape) for law in (self.changed, self.usual))
        escaped = torch.rand_like(usual.sum(-1)) < self.log_odds.sigmoid()
        return torch.where(escaped[..., None], usual, changed)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:  # type: ignore[override]
        wider = shallow_copy(self)
        wider._batch_shape = torch.Size(batch_shape)
        return wider
