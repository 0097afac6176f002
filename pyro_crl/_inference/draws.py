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

    def log_likelihood(self, x: Tensor, codes: Tensor, environment: int) -> tuple[Tensor, Tensor]:
        """(S, rows) values of log p(x | code), up to a constant for each row, and their (S, rows, k) derivatives.

        Those are in k parameters that may differ between environments, and have standard normal priors.
        """


@dataclass(frozen=True)
class Draws:
    """p(row) is proportional to Σ exp(log_weight) p(code) over its S draws. Rows without noise have one.

    A change θ in an environment's instruments adds θ·score − ½ θ·information·θ to a log-weight.
    """

    codes: Tensor  # (S, N, n)
    log_weights: Tensor  # (S, N)
    scores: Tensor  # (S, N, k)
    environment: Tensor  # (N,), rising

    @classmethod
    @torch.no_grad()
    def of(cls, measurement: Measurement, rows: Rows) -> Self:
        parts = []
        for e, values in enumerate(rows.by_environment(rows.values.T)):
            for x in values.T.split(max(1, VALUES_AT_ONCE // len(values))):
                codes, log_proposal = measurement.propose(x, e)
                log_likelihood, scores = measurement.log_likelihood(x, codes, e)
                parts.append((codes.float(), (log_likelihood - log_proposal).log_softmax(0).float(), scores.float()))
        codes, log_weights, scores = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        return cls(codes, log_weights, scores, rows.environment)

    @cached_property
    def sizes(self) -> Tensor:
        return self.environment.bincount()

    @cached_property
    def information(self) -> Tensor:
        """(E, k, k), of one row whose code is known."""
        return torch.stack([part.flatten(0, 1).T @ part.flatten(0, 1) / part.shape[:2].numel() for part in self.scores.split(self.sizes.tolist(), 1)])

    def batches(self, rows: int) -> Iterator[tuple[int, slice]]:
        """An environment, and the places of at most this many of its rows."""
        ends = self.sizes.cumsum(0).tolist()
        for e, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
            for start in range(first, end, rows):
                yield e, slice(start, min(start + rows, end))
