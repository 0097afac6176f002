"""The independent normals that stand for the model's priors, as its trace gives them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..._model.mixing import NONE
from ..._model.scale_mixtures import as_scale_mixture, entries_of
from ..._model.sites import Sites
from ..space import CURVES
from ..traces import Site, normal_of, prior_sites
from .saturated import Saturated


@dataclass(frozen=True)
class Prior:
    """Of the free sites, given the values of all others.

    Attributes:
        sites: the trace at those values.
        means, scales: of the shared parameters and of the environments' own. A scale of 0 holds one at its mean.
    """

    values: Sites
    sites: dict[str, Site]
    means: tuple[Tensor, Tensor]
    scales: tuple[Tensor, Tensor]

    @classmethod
    @torch.no_grad()
    def of(cls, saturated: Saturated, values: Sites, widths: Sites, narrowing: float = 1.0) -> Self:
        """``widths`` multiplies the scales of some sites, and an entry with a width of 0 is held at its value.

        A coefficient's prior has heavy tails, so its normal is widened by its own size. Before that, the usual size of
        one that is on is multiplied by ``narrowing``.
        """
        space, sites, means, scales = saturated.space, prior_sites(saturated.model, values), {}, {}
        targeted = saturated.layout.targets[:, None]
        used = {
            "intervened_mean": targeted,
            "intervened_precision": targeted,
            "offsets": saturated.movable[:, None, None],
        }
        for name in space.shapes:
            law, value = entries_of(sites[name]["fn"]), values[name]
            if name in space.mixtures:
                squares = value.square().mean(1, keepdim=True) if name == CURVES else value.square()
                usual = as_scale_mixture(name, law, value).on().variance
                mean, scale = 0 * value, (narrowing**2 * usual + squares).sqrt()
            else:
                mean, scale = (each.to(value) for each in normal_of(law))
            width = torch.ones_like(value) * widths.get(name, 1.0) * used.get(name, 1.0)
            means[name] = mean.where(width > 0, space.transforms[name].inv(value))
            scales[name] = width * scale * (scale > 2 * NONE)
        return cls(values, sites, space.joined(means), space.joined(scales))

    @property
    def log_prob_of_choices(self) -> float:
        """Of the discrete sites, and of any that is observed."""
        sites = (
            site for site in self.sites.values() if site["is_observed"] or site["fn"].has_enumerate_support
        )
        return float(sum(site["fn"].log_prob(site["value"]).sum() for site in sites))

    def log_prob(self, flat: tuple[Tensor, Tensor]) -> float:
        """Up to a constant."""
        each = zip(flat, self.means, self.scales, strict=True)
        return (
            -sum(
                float(torch.where(scale > 0, (x - mean) / scale, 0).square().sum()) for x, mean, scale in each
            )
            / 2
        )
