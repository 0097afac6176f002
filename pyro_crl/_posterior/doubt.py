"""Draws of linear mechanisms for fits that were saved in format 1, which keeps none.

A guide holds the mixing at its estimate, and so is too sure. Here the latents' affine head is drawn first, from its
Laplace approximation, and then the mechanisms from their exact posterior under that head. For other kinds of
mechanism, these are draws of the closest linear system.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._inference.moments import Moments
from .._model import conjugate
from .._model.graphs import MAX_LISTED
from .._model.guide import Guide
from .._model.linear import LinearGaussian, LinearGuide, LinearSCM
from .curvature import HeadDoubt
from .fitted import Fitted
from .record import Record

DESIGN_EFFECT = 2.0  # the rows that count as one, as a flow can err in more ways than a head
# A budget: simulated for each environment's moments, which they match exactly under linear mechanisms.
ROWS = 1000
DRAWS_AT_ONCE = 200  # bounds their memory


@dataclass(frozen=True)
class Doubt:
    """The (E, n + 1, n + 1) scatter that the rows are worth under one graph, and which of them set the scale."""

    fitted: Fitted
    scatter: Tensor
    reference: Tensor
    heads: HeadDoubt

    @classmethod
    def each(cls, record: Record, guide: Guide, graphs: list[int]) -> Iterator[Self]:
        """For some graphs of one chain. Large ones have one head, and so share its costly expansion."""
        model, heads, places = record.program.model, None, torch.arange(len(record.latents))
        reference = places if record.observational is None else places[record.observational, None]
        worth = torch.tensor([len(z) for z in record.latents]) / (DESIGN_EFFECT * record.notes.temperature)
        noise = torch.randn(ROWS, len(record.latent_names), dtype=torch.float64)
        noise = torch.linalg.qr(noise - noise.mean(0)).Q * ROWS**0.5
        for fitted in (Fitted(model, guide, index) for index in graphs):
            rows = torch.stack([pad(fitted.scm(e).solve(noise), (0, 1), value=1.0) for e in places.tolist()])
            scatter = rows.mT @ rows * worth[:, None, None] / ROWS
            if heads is None or len(fitted.graph) <= MAX_LISTED:
                heads = HeadDoubt.around(scatter, fitted.graph, model.targets[:, 0])
            yield cls(fitted, scatter, reference, heads)

    def sites(self, targeted: Tensor) -> dict[str, Tensor]:
        """A draw of the linear sites for each of (draws, E, 1, n) targets, with the draws at dim −3."""
        sites, places = self._many(targeted), torch.arange(len(self.scatter))[:, None]
        # The scatter was simulated from a posterior, so the prior has pulled at small scales twice.
        twice = self._posterior(self.scatter[None]).centre(torch.tensor([[0]]), places)
        once = self.fitted.guide._mechanisms.centre(torch.tensor([[self.fitted.index]]), places)
        return sites | {name: sites[name] * once[name] / twice[name] for name in sites if "precision" in name}

    def strengths(self, environment: int | None, count: int) -> tuple[Tensor, Tensor]:
        """Those of the linear system's edges in one environment: (n, n) at its centre, and ``count`` draws."""
        targets, place = self.fitted.model.targets[:, :1], environment or 0
        centre = self._posterior(self.scatter[None]).centre(torch.tensor([0]), torch.tensor([place]))
        sites = self._many(targets.expand(count, -1, -1, -1))
        drawn = {
            name: value[:, place if name.startswith("intervened") else 0, 0] for name, value in sites.items()
        }
        return self._scm(centre, environment).strengths()[0], self._scm(drawn, environment).strengths()

    def _scm(self, sites: dict[str, Tensor], environment: int | None) -> LinearSCM:
        graph = self.fitted.graph
        return LinearGaussian(len(graph)).linear(sites, graph, self.fitted.targets(environment))

    def _posterior(self, scatter: Tensor) -> LinearGuide:
        graphs = self.fitted.graph.expand(len(scatter), -1, -1)
        return conjugate.posterior(scatter, graphs, self.fitted.model.targets[:, 0])

    def _many(self, targeted: Tensor) -> dict[str, Tensor]:
        parts = [self._sites(part) for part in targeted.split(DRAWS_AT_ONCE)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _sites(self, targeted: Tensor) -> dict[str, Tensor]:
        count, graph, none = len(targeted), self.fitted.graph, self.scatter.new_zeros(1)
        linear = torch.eye(len(graph)) + self.heads.draw(graph, count)
        mean, covariance = Moments(self.scatter[self.reference].sum(0), none).gaussians()
        linear = linear * (covariance.diagonal() / (linear @ covariance * linear).sum(-1)).sqrt()[..., None]
        heads = torch.cat([linear, mean - linear @ mean], -1)
        guide = self._posterior(Moments(self.scatter[None], none).after(heads).scatter)
        return guide.draw(torch.arange(count)[:, None, None], graph, targeted)
