"""The seam between an observation model and the evidence: weighted draws of each row's code."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from .rows import Rows

VALUES_AT_ONCE = 1 << 20  # bounds the memory of a pass over the columns


class Measurement(Protocol):
    """How a row's (d,) columns follow from its (n,) code, which is an invertible function of its latents."""

    def propose(self, x: Tensor, environment: int) -> tuple[Tensor, Tensor]:
        """For (rows, d) values: (S, rows, n) codes, and the (S, rows) log-density that they were drawn with."""

    def log_likelihood(self, x: Tensor, codes: Tensor, environment: int) -> Tensor:
        """(S, rows): log p(x | code), up to a constant for each row."""


@dataclass(frozen=True)
class Draws:
    """p(row) is proportional to Σ exp(log_weight) p(code) over its S draws. Rows without noise have one."""

    codes: Tensor  # (S, N, n)
    log_weights: Tensor  # (S, N)
    environment: Tensor  # (N,), rising

    @classmethod
    @torch.no_grad()
    def of(cls, measurement: Measurement, rows: Rows) -> Self:
        codes, log_weights = [], []
        for e, values in enumerate(rows.by_environment(rows.values.T)):
            for x in values.T.split(max(1, VALUES_AT_ONCE // len(values))):
                drawn, log_proposal = measurement.propose(x, e)
                codes.append(drawn.float())
                log_ratio = measurement.log_likelihood(x, drawn, e) - log_proposal
                log_weights.append(log_ratio.log_softmax(0).float())
        return cls(torch.cat(codes, 1), torch.cat(log_weights, 1), rows.environment)

    @cached_property
    def sizes(self) -> Tensor:
        return self.environment.bincount()

    def batches(self, rows: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """An environment, with the codes and log-weights of at most this many of its rows."""
        sizes = self.sizes.tolist()
        for e, each in enumerate(zip(self.codes.split(sizes, 1), self.log_weights.split(sizes, 1), strict=True)):
            for codes, log_weights in zip(*(part.split(rows, 1) for part in each), strict=True):
                yield e, codes, log_weights
