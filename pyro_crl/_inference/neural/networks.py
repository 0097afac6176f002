"""Fitting neural mechanisms to latents that are held fixed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor

from ..._model import conjugate
from ..._model.families import family
from ..._model.mechanisms import Kind
from ..._model.pointwise import PointGuide, Pointwise
from ..moments import Moments
from ..rows import Rows
from ..training import Stage, robust_loss, train

BATCH = 768  # rows over all environments
LEAST = 32  # rows an environment
VALUES_AT_ONCE = 1 << 18  # rows times networks; bounds the memory of a pass over a whole data set
EXTREME = 50.0  # standard deviations at which a latent is clipped, so that a wild row can't spoil the start


@dataclass(frozen=True)
class Networks:
    """C copies of all n mechanisms. Each copy has its own parent sets, which may form cycles."""

    family: Pointwise
    guide: PointGuide
    graphs: Tensor  # (C, n, n)
    targets: Tensor  # (E, n)

    @classmethod
    def linear(cls, kind: Kind, latents: Rows, source: Tensor, graphs: Tensor, targets: Tensor) -> Self:
        """Start as the best linear Gaussian mechanisms. Of (N, S, n) latents, copy c takes ``source[c]``."""
        values = latents.values.permute(1, 2, 0).clamp(-EXTREME, EXTREME)
        scatter = Moments.of(values, None, latents).scatter[source]
        start = conjugate.posterior(scatter, graphs, targets)
        mechanisms = cast(Pointwise, family(kind, graphs.shape[-1])).to(values)
        guide = mechanisms.guide(len(graphs), len(targets))
        with torch.no_grad():
            direct, intervened = guide.weights["direct"], guide.weights["intervened"]
            direct[:, :, 0], direct[:, :, 1, -1] = start.coefficients, -start.log_precision[:, 0] / 2
            intervened[..., 0], intervened[..., 1] = (
                start.intervened_mean,
                -start.intervened_log_precision / 2,
            )
        return cls(mechanisms, guide, graphs, targets)

    def fit(self, latents: Rows, source: Tensor, stage: Stage) -> Self:
        """Train in place."""
        training, held_out = latents[~latents.held_out], latents[latents.held_out]
        total = training.sizes.sum()
        shares, batch = training.sizes / total, latents.batch_size(BATCH, LEAST)
        environments = torch.arange(len(shares), device=shares.device)

        def loss() -> Tensor:
            terms = self._terms(training.batch(batch).movedim(2, 0)[source], environments)
            return self.guide.penalty() / total - terms.mean(-1).sum((0, 2)) @ shares

        def held_out_loss() -> Tensor:
            return robust_loss(self.log_densities(held_out, source), held_out, shares)

        train(self.guide, loss, held_out_loss, stage)
        return self

    @torch.no_grad()
    def terms(self, latents: Rows, source: Tensor) -> Iterator[Tensor]:
        """For each environment in turn, the (C, n, rows) log-density of each latent given its parents."""
        size = max(64, VALUES_AT_ONCE // self.graphs[..., 0].numel())
        for e, values in enumerate(latents.values.split(latents.sizes.tolist())):
            parts = (part.movedim(1, 0)[source, None] for part in values.split(size))
            yield torch.cat([self._terms(part, source.new_tensor([e]))[:, 0] for part in parts], -1)

    def log_densities(self, latents: Rows, source: Tensor) -> Tensor:
        """(C, N)."""
        return torch.cat([terms.sum(1) for terms in self.terms(latents, source)], -1)

    def untargeted(self) -> Self:
        return replace(self, targets=torch.zeros_like(self.targets))

    def _terms(self, values: Tensor, environments: Tensor) -> Tensor:
        """From (C, environments, rows, n) values."""
        copy = torch.arange(len(values), device=values.device)[:, None, None]
        weights = self.guide.centre(copy, environments[:, None])
        scm = self.family.latents(weights, self.graphs[copy], self.targets[environments, None])
        return scm.terms(values, values).mT
