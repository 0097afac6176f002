"""Graphs with the mixings that go with them, and the form in which the rounds hand them in."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._model.flow import Flow
from ..._model.maps import affine
from ..._model.mechanisms import Kind, MechanismGuide
from ..layout import Layout
from ..moments import Moments
from ..rows import Rows
from .evidence import Evidence

FAR = 10.0  # standard deviations beyond which a row does not count towards the latents' scale


@dataclass(frozen=True)
class Hypotheses:
    """K graphs under each of R restarts. Each has its own head, on one of a batch of flows."""

    graphs: Tensor  # (K, n, n)
    heads: Tensor  # (R, K, n, n + 1)
    flow_of: Tensor  # (R, K), the copy of the flow

    def __getitem__(self, which: Tensor) -> "Hypotheses":
        return Hypotheses(self.graphs[which], self.heads[:, which], self.flow_of[:, which])

    def restarts(self, order: Tensor) -> "Hypotheses":
        return Hypotheses(self.graphs, self.heads[order], self.flow_of[order])

    def rescaled(self, scale: Tensor, shift: Tensor) -> "Hypotheses":
        """The same, for the latents scale · z + shift."""
        heads = self.heads * scale[..., None]
        heads[..., -1] += shift
        return replace(self, heads=heads)


@dataclass(frozen=True)
class Outcome:
    """The end of the rounds. The most probable graph comes first, and so does the restart that fits it best."""

    family: Kind
    flow: Flow
    layout: Layout
    hypotheses: Hypotheses
    mechanisms: tuple[MechanismGuide, ...]  # one a restart, with a copy for each graph
    evidence: Evidence
    targets: Tensor  # (R, E, T) log-probabilities of the layout's candidates
    settled: bool  # whether SVI refined the most probable graph, or one much like it


@torch.no_grad()
def convention(
    flow: Flow, found: Hypotheses, rows: Rows, kept: Tensor, layout: Layout
) -> tuple[Tensor, Tensor]:
    """The (R, K, n) scale and shift that give each latent mean 0 and variance 1 in the reference rows.

    The first hypothesis is signed so that each latent's anchor raises it, and the others so as to agree with it.
    """
    y = flow(rows.values.T, found.flow_of[0, :1])[0]
    leader = affine(found.heads[0, :1], y.double())[0]
    usable = kept | (leader.abs().amax(0) < FAR)
    leader, rows = leader[:, usable], rows[usable]
    centred = (leader - leader.mean(1, keepdim=True)).to(y)
    moments, products = [], []
    for copies in flow.batches(len(rows.values)):
        y, log_det = flow(rows.values.T, copies)
        moments.append(Moments.of(y, log_det, rows))
        products.append(centred @ y.mT)
    mean, covariance = (x[found.flow_of] for x in layout.reference(Moments.joined(moments)))
    linear = found.heads[..., :-1]
    centre = (linear @ mean)[..., 0] + found.heads[..., -1]

    rise = ((leader - centre[0, 0, :, None]) * (rows.environment == layout.anchors[:, None])).sum(1)
    agreement = (linear * torch.cat(products)[found.flow_of]).sum(-1) * torch.where(rise < 0, -1, 1)
    scale = torch.where(agreement < 0, -1, 1) * (linear @ covariance * linear).sum(-1).rsqrt()
    return scale, -scale * centre
