"""A mode of the saturated model, as the steps hand it on."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._model.confounding import by_pair
from .._model.flow import Flow
from .._model.sites import Sites
from .._model.terms import Terms
from .layout import Layout


@dataclass(frozen=True)
class Mode:
    """One flow, with targets, terms, and values of the sites. Its residual layer is affine.

    A site that ``values`` lacks starts at the centre of its prior. Rows may escape if it has ``escapes``.
    """

    flow: Flow
    values: Sites
    terms: Terms
    layout: Layout

    def with_terms(self, terms: Terms) -> Self:
        """New ones start at 0."""
        values = self.values | {"curves": terms.taking(self.terms, self.values["curves"])}
        return replace(self, values=values, terms=replace(terms, units=self.terms.units))

    def aligned(self, other: Layout) -> Self:
        """With its latents in the places of those of another layout that have the most experiments in common."""
        layout, order = self.layout.aligned(other)
        if torch.equal(order, order.sort().values):
            return replace(self, layout=layout)
        # Only these sites are known to belong to single latents. The rest start again from their priors.
        values = {
            name: self.values[name][..., order]
            for name in ("intervened_mean", "intervened_precision", "tails")
        }
        kept = ("curves", "offsets", "offset_scale", "outliers", "escapes")
        values |= {name: value for name, value in self.values.items() if name in kept}
        if "confounding" in self.values:
            first, second = order[torch.triu_indices(len(order), len(order), 1, device=order.device)]
            values["confounding"] = by_pair(self.values["confounding"], len(order))[first, second]
        values["unmixing"] = self.values["unmixing"][order]
        values["coefficients"] = pad(self.values["coefficients"][order][:, order], (0, 1))
        return type(self)(self.flow, values, self.terms.renamed(order), layout)


def intervened(mean: Tensor, precision: Tensor) -> Sites:
    """The sites of the targets' laws, from (E, n) values."""
    return {"intervened_mean": mean[:, None], "intervened_precision": precision[:, None]}
