"""A field of contenders: each graph of each restart, with a flow and networks of its own."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..._model.flow import Flow
from ..._model.maps import affine
from ..._model.mechanisms import Kind
from ..initialise.targets import weigh_targets
from ..layout import Layout
from ..rows import Rows
from ..training import ROW_LIMIT, Stage, floored
from .evidence import EXAGGERATION, find_temperature
from .hypotheses import Hypotheses, convention
from .networks import Networks
from .refine import refine
from .toggles import edge_cost

HOPELESS = 50.0  # nats of tempered evidence by which a contender must trail in every restart to be dropped


@dataclass(frozen=True)
class Field:
    """Copy r · K + k of the flow and of the networks belongs to graph k of restart r."""

    flow: Flow
    hypotheses: Hypotheses
    networks: Networks
    layout: Layout
    latents: Rows  # (N, R · K, n)
    log_likelihoods: Tensor  # (R, K)
    temperature: float

    @classmethod
    def train(
        cls, family: Kind, flow: Flow, starts: Hypotheses, layout: Layout, rows: Rows, stage: Stage
    ) -> Self:
        """Give each hypothesis a copy of its flow, and fit that and its mechanisms together by SVI."""
        restarts, none = len(starts.heads), torch.zeros_like(rows.held_out)
        starts = starts.rescaled(*convention(flow, starts, rows, none, layout))
        flow, heads = flow.select(starts.flow_of.flatten()), starts.heads.flatten(0, 1)
        graphs, own = starts.graphs.repeat(restarts, 1, 1), torch.arange(len(heads), device=heads.device)
        latents = unmix(flow, heads, rows)[0]
        networks = Networks.linear(family, latents, own, graphs, layout.targets)
        heads = refine(flow, heads, graphs, family, networks.guide, rows, layout, restarts, stage)[0]

        latents, log_det = unmix(flow, heads, rows)
        densities = floored(networks.log_densities(latents, own) + log_det, rows).double()
        own = own.view(restarts, -1)
        totals = densities.sum(-1)[own]
        temperature = find_temperature(
            densities[own.gather(1, totals.argmax(1, keepdim=True))[:, 0]], rows.temperature
        )
        found = Hypotheses(starts.graphs, heads.unflatten(0, own.shape), own)
        return cls(flow, found, networks, layout, latents, totals, temperature)

    @property
    def scores(self) -> Tensor:
        """(R, K) log-evidence."""
        cost = edge_cost(len(self.latents.values), self.temperature) * self.hypotheses.graphs.sum((1, 2))
        return self.log_likelihoods / self.temperature - cost

    def latents_of(self, copies: Tensor) -> Rows:
        return replace(self.latents, values=self.latents.values[:, copies])

    def weigh_targets(self) -> Tensor:
        """(R, E, T) log-probabilities, under each restart's best graph.

        A latent's rows in one environment are scored by its usual mechanism, and by one without parents.
        """
        own = torch.arange(self.flow.copies, device=self.scores.device)
        best = self.hypotheses.flow_of.gather(1, self.scores.argmax(1, keepdim=True))[:, 0]
        cut = replace(self.networks, targets=torch.ones_like(self.layout.targets))
        gains = []
        for e, (usual, changed) in enumerate(
            zip(
                self.networks.untargeted().terms(self.latents, own), cut.terms(self.latents, own), strict=True
            )
        ):
            values = self.latents.values[self.latents.environment == e][:, best].permute(1, 2, 0)
            normal = torch.distributions.Normal(values.mean(-1, keepdim=True), values.std(-1, keepdim=True))
            changed = torch.where(self.layout.targets[e, :, None], changed[best], normal.log_prob(values))
            gain = (changed - usual[best]).clamp(-ROW_LIMIT, ROW_LIMIT).sum(-1).double()
            gains.append(
                gain / (EXAGGERATION * self.temperature) - edge_cost(values.shape[-1], self.temperature) / 2
            )
        return weigh_targets(torch.stack(gains, 1), self.layout)


@torch.no_grad()
def unmix(flow: Flow, heads: Tensor, rows: Rows) -> tuple[Rows, Tensor]:
    """The (N, C, n) latents, and the (C, N) log-determinants."""
    latents = rows.values.new_empty(len(rows.values), flow.copies, flow.n)
    log_det = torch.linalg.slogdet(heads[..., :-1])[1][:, None].repeat(1, len(latents))
    for copies in flow.batches(len(latents)):
        y, own = flow(rows.values.T, copies)
        latents[:, copies] = affine(heads[copies].to(y), y).permute(2, 0, 1)
        log_det[copies] += own
    return replace(rows, values=latents), log_det
