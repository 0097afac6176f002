"""The seam between an observation model and the evidence: draws of each row's code, over flat rows."""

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

    def propose(self, x: Tensor, environment: int) -> Tensor:
        """(S, rows, n) codes that stand for the posterior of (rows, d) values. Rows without noise have one."""

    def log_likelihood(self, x: Tensor, code: Tensor, environment: int, drift: Tensor) -> Tensor:
        """(rows,): log p(x | code), up to a constant, if the instruments have drifted by (rows, k) amounts."""

    @property
    def n_drifting(self) -> int:
        """k, the number of parameters that may differ between environments. They have standard normal priors."""


@dataclass(frozen=True)
class Draws:
    codes: Tensor  # (S, N, n)
    scores: Tensor  # (N, k), of each row in the drift of its instruments
    environment: Tensor  # (N,), rising

    @classmethod
    @torch.no_grad()
    def of(cls, measurement: Measurement, rows: Rows) -> Self:
        codes, scores = [], []
        for e, values in enumerate(rows.by_environment(rows.values.T)):
            for x in values.T.split(max(1, VALUES_AT_ONCE // len(values))):
                codes.append(measurement.propose(x, e))
                drift = x.new_zeros(len(x), measurement.n_drifting, requires_grad=True)
                for code in codes[-1]:
                    with torch.enable_grad():
                        measurement.log_likelihood(x, code, e, drift).sum().backward(inputs=[drift])
                assert drift.grad is not None
                scores.append(drift.grad / len(codes[-1]))
        return cls(torch.cat(codes, 1).float(), torch.cat(scores).float(), rows.environment)

    @property
    def exact(self) -> bool:
        return len(self.codes) == 1

    @cached_property
    def sizes(self) -> Tensor:
        return self.environment.bincount()

    def batches(self, rows: int) -> Iterator[tuple[int, slice]]:
        """An environment, and the places of at most this many of its rows."""
        ends = self.sizes.cumsum(0).tolist()
        for e, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
            for start in range(first, end, rows):
                yield e, slice(start, min(start + rows, end))
