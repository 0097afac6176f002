"""The rows that a fit works on: split into training and held-out parts, and served in minibatches."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

HELD_OUT_SHARE = 0.2  # a budget: of an environment, to stop the stages and for the checks
HELD_OUT_MOST = 1000  # rows an environment, which give a mean to 0.03 standard deviations
SAMPLE_MOST = 4096  # a budget: rows an environment in a sample
SAMPLE_VALUES = 1 << 24  # bounds the memory of a sample
# A budget, as a share of the rows. A step that is more exact than the data are gains nothing.
BATCH_SHARE = 0.15
BLOCK_ROWS = 250  # a budget. Longer blocks need more rows to fill them up


@dataclass(frozen=True)
class Blocks:
    """B equally long runs of rows, each from one environment, which the model takes as B environments.

    Attributes:
        places: (B, rows), among all rows.
        weights: (B, rows), the rows that each stands for. It is 0 for one that only fills its block up.
    """

    environments: Tensor
    places: Tensor
    weights: Tensor

    def split(self, rows: int) -> list["Blocks"]:
        """Into parts of about this many rows."""
        size = max(1, rows // self.places.shape[1])
        return [
            Blocks(*part) for part in zip(*(each.split(size) for each in vars(self).values()), strict=True)
        ]


@dataclass(frozen=True)
class Rows:
    """(N, d) values, with the environment of each row, in rising order, and whether it is held out.

    If the values are estimates that differ in their errors, ``errors`` has each one's (d, d) covariance less the
    mean one. If they are less the effects of some (N, c) ``covariates``, those are kept beside them.
    """

    values: Tensor
    environment: Tensor
    held_out: Tensor
    errors: Tensor | None = None
    covariates: Tensor | None = None

    @classmethod
    def split(cls, environments: list[Tensor]) -> "Rows":
        """Join the environments, and hold out a random part of each."""
        values = torch.cat(environments)
        sizes = [len(x) for x in environments]
        held_out = [torch.randperm(size) < min(HELD_OUT_SHARE * size, HELD_OUT_MOST) for size in sizes]
        environment = torch.repeat_interleave(torch.tensor(sizes))
        return cls(values, environment.to(values.device), torch.cat(held_out).to(values.device))

    def __getitem__(self, mask: Tensor) -> "Rows":
        errors, covariates = (None if each is None else each[mask] for each in (self.errors, self.covariates))
        return Rows(self.values[mask], self.environment[mask], self.held_out[mask], errors, covariates)

    @cached_property
    def sizes(self) -> Tensor:
        return self.environment.bincount()

    def batch(self, rows: int, environments: Tensor | slice = slice(None)) -> Tensor:
        """(E, rows, d): equally many from each environment, drawn with replacement."""
        sizes, ends = self.sizes[environments, None], self.sizes.cumsum(0)[environments, None]
        draws = torch.randint(1 << 62, (len(sizes), rows), device=sizes.device)
        return self.values[ends - sizes + draws % sizes]

    def batch_size(self, most: int, least: int) -> int:
        """Rows an environment in a minibatch, for at most ``most`` in all, and at least ``least`` each."""
        return max(least, min(most, int(BATCH_SHARE * len(self.values))) // len(self.sizes))

    def sample(self, rows: int) -> Tensor:
        """A large batch, of about this many rows in all; fewer if there are very many columns."""
        return self.batch(
            min(SAMPLE_MOST, max(2, min(rows, SAMPLE_VALUES // self.values.shape[1]) // len(self.sizes)))
        )

    def thinned(self, most: int) -> "Rows":
        """Evenly spaced rows, of which each environment keeps up to this many."""
        sizes, environment = self.sizes, self.environment
        if sizes.max() <= most:
            return self
        places = torch.arange(len(environment), device=sizes.device) - (sizes.cumsum(0) - sizes)[environment]
        return self[places * most % sizes[environment] < most]

    def blocks(self, most: int | None = None) -> Blocks:
        """All rows in their order, or up to this many evenly spaced ones of each environment."""
        sizes = self.sizes
        counts = sizes if most is None else sizes.clamp(max=most)
        usual = int(counts.median())
        length = math.ceil(usual / math.ceil(usual / BLOCK_ROWS))
        repeats = (counts + length - 1) // length
        environments = torch.repeat_interleave(repeats)
        ranks = (
            torch.arange(len(environments), device=sizes.device) - (repeats.cumsum(0) - repeats)[environments]
        )
        ranks = ranks[:, None] * length + torch.arange(length, device=sizes.device)
        size, count, start = (each[environments, None] for each in (sizes, counts, sizes.cumsum(0) - sizes))
        return Blocks(
            environments,
            start + ranks.minimum(count - 1) * size // count,
            (ranks < count) * size.double() / count,
        )

    def by_environment(self, values: Tensor) -> tuple[Tensor, ...]:
        """Split (..., N) values along their last dimension."""
        return values.split(self.sizes.tolist(), -1)
