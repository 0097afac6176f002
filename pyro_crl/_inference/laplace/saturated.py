"""The saturated model of one mode: the Pyro model with a weight for every ordered pair of latents, cycles allowed."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.escapes import Escaping
from ..._model.flow import Flow
from ..._model.frozen import FrozenMixing
from ..._model.program import Model
from ..._model.saturated import Drifting
from ..._model.sites import Sites
from ..._model.terms import Terms
from ..layout import Layout
from ..mode import Mode
from ..rows import Blocks, Rows
from ..space import GIVEN, Space
from ..traces import Site, log_density, prior_sites, row_sites, single

VALUES_AT_ONCE = 1 << 21  # bounds the memory of a pass over the rows
LEAST_ROWS = 500  # of an environment in a sample, if it has as many; enough for a variance to within about 6%


@dataclass(frozen=True)
class Saturated:
    """The rows' codes, and all that the model takes as given while its flow is frozen.

    Attributes:
        graph: the (n, n) edges that have weights.
        first, frequencies, scales, movable, error_root: as in :class:`FrozenMixing`.
        unevenness: as in :class:`Drifting`.
    """

    codes: Rows
    flow: Flow
    layout: Layout
    graph: Tensor
    terms: Terms
    first: Tensor
    frequencies: Tensor
    scales: Tensor
    movable: Tensor
    escapes: bool
    error_root: Tensor | None = None
    unevenness: float = 0.0
    _flowed: list[tuple[Rows, Tensor, Tensor]] = field(
        default_factory=list
    )  # it changes only with the offsets

    @classmethod
    def of(cls, mode: Mode, codes: Rows, movable: Tensor) -> Self:
        """With an affine residual layer. The codes have an error if the mode has a value for it."""
        head, layout = mode.values["unmixing"], mode.layout
        return cls(
            *(codes, mode.flow, layout, layout.allowed, mode.terms, head, head[:0], head[:, :0], movable),
            escapes="escapes" in mode.values,
            error_root=mode.values.get("code_error"),
        )

    @cached_property
    def mixing(self) -> FrozenMixing:
        layer = self.first, self.frequencies, self.scales, self.movable
        return FrozenMixing(self.flow, *layer, self.error_root, self.codes.errors is not None).float()

    @cached_property
    def model(self) -> Model:
        mechanisms, targets = Drifting(self.terms, self.unevenness), self.layout.targets[:, None]
        model = self.layout.model._with_departures(
            self.graph[None], targets, mechanisms, self.mixing, self.escapes
        )
        return model.to(self.codes.values.device, torch.float32)

    @cached_property
    def space(self) -> Space:
        """One pass over a row of each environment shows which sites the rows read."""
        with torch.enable_grad():
            sites = prior_sites(self.model, {})
            values = {name: site["value"].clone() for name, site in sites.items() if not site["is_observed"]}
            inputs = {name: x.requires_grad_() for name, x in values.items() if x.is_floating_point()}
            x = self.codes.values.new_zeros(len(self.movable), 1, self.mixing.n_columns)
            total = log_density(row_sites(self.model, values, x)).sum()
            slopes = torch.autograd.grad(total, list(inputs.values()), allow_unused=True)
        read = {
            name
            for (name, x), slope in zip(inputs.items(), slopes, strict=True)
            if slope is not None or not x.numel()
        }
        return Space.of(sites, read | {"offsets"})  # those act before the flow

    def completed(self, values: Sites) -> Sites:
        """A value of every site, in float64: the given one, or else the centre of its prior."""
        n, values = self.layout.n, {name: value for name, value in values.items() if name not in GIVEN}
        zero = self.layout.choice.new_zeros(())
        given = {
            "graph": zero,
            "target": zero.expand(len(self.movable), 1),
            "precision": self.first.new_ones(n),
        }
        given |= {"weight_drift": self.first.new_zeros(n, n), "curve_drift": 0 * values["curves"]}
        sites = prior_sites(self.model, values | given)
        found = {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
        found |= {name: value for name, value in (values | given).items() if name in found}
        return {name: value.double() if value.is_floating_point() else value for name, value in found.items()}

    def rows(self, values: Sites) -> Tensor:
        """As the mixing takes them."""
        codes, offsets = self.codes, values["offsets"][:, 0].float() * self.movable[:, None]
        if not (self._flowed and self._flowed[0][0] is codes and torch.equal(self._flowed[0][1], offsets)):
            with torch.no_grad():
                rows = self.mixing.rows(codes.values.float(), offsets[codes.environment], codes.errors)
            self._flowed[:] = [(codes, offsets, rows)]
        return self._flowed[0][2]

    @cached_property
    def blocks(self) -> list[Blocks]:
        """All rows, in parts that fit in memory."""
        width = self.layout.n * (len(self.frequencies) + 4 * self.layout.n + 20 * bool(len(self.terms)))
        return self.codes.blocks().split(VALUES_AT_ONCE // width)

    def sites_of(self, values: Sites, blocks: Blocks) -> dict[str, Site]:
        """The sites of some rows."""
        own = self.space.of_environments(single(values), blocks.environments)
        return row_sites(self.model, own, self.rows(values)[blocks.places])

    @torch.no_grad()
    def log_likelihood(self, values: Sites) -> float:
        return float(
            sum(
                (log_density(self.sites_of(values, each)).double() * each.weights).sum()
                for each in self.blocks
            )
        )

    @torch.no_grad()
    def unmixed(self, values: Sites) -> "Unmixed":
        parts = []
        for blocks in self.blocks:
            site = self.sites_of(values, blocks)["latents"]
            z, law = site["value"], site["fn"]
            ordinary, own = torch.sub(*law.parts(z)).sigmoid(), torch.ones_like(z[..., 0])
            if isinstance(law.ordinary, Escaping):
                targeted = self.layout.targets[blocks.environments].any(1, keepdim=True)
                own = torch.sub(*law.ordinary.parts(z)).sigmoid().where(targeted, 1)
            parts.append(torch.cat([z, ordinary[..., None], own[..., None]], -1)[blocks.weights > 0])
        found = torch.cat(parts)
        return Unmixed(self.codes, found[:, :-2], found[:, -2].nan_to_num(0), found[:, -1].nan_to_num(0))


@dataclass(frozen=True)
class Unmixed:
    """Each row's measured latents, its chance of being no outlier, and that of not escaping if it is none."""

    codes: Rows
    latents: Tensor
    ordinary: Tensor
    perturbed: Tensor

    @cached_property
    def scatter(self) -> Tensor:
        """(E, n + 1, n + 1): the sum of u uᵀ over the rows that follow their environment's own mechanisms.

        u is the latents followed by a 1.
        """
        u = pad(self.latents.double(), (0, 1), value=1.0).T * (self.ordinary * self.perturbed).sqrt()
        return torch.stack([part @ part.T for part in self.codes.by_environment(u)])

    def sample(self, rows: int) -> list[Tensor]:
        """For each environment, the latents of its share of about this many such rows."""
        share, found = rows / len(self.latents), []
        parts = map(self.codes.by_environment, (self.latents.T, self.ordinary * self.perturbed))
        for latents, chances in zip(*parts, strict=True):
            kept = latents.T[chances >= chances.median().clamp(max=0.5)]
            found.append(kept[:: math.ceil(len(kept) / max(LEAST_ROWS, share * len(kept)))].double())
        return found
