"""Point estimates of the saturated model, one for each restart, as the steps hand them on."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .._model.flow import Flow
from .laplace.saturated import Parameters
from .layout import Layout
from .moments import Moments
from .targets import noise_terms, to_latents


@dataclass(frozen=True)
class Estimate:
    """The residual layers are affine here, and every latent has an intervention in case it proves to be a target.

    The restart that fits best comes first.
    """

    flow: Flow | None  # with a copy for each restart
    points: list[Parameters]
    layout: Layout

    @classmethod
    def matching(cls, flow: Flow | None, offsets: Tensor, moments: Moments, layout: Layout) -> Self:
        """From (R, E, n) offsets and the moments of the flows' output, for the layout's targets."""
        return cls(flow, [_matching(own, moments[r : r + 1], layout) for r, own in enumerate(offsets)], layout)

    def flow_of(self, restart: int) -> Flow | None:
        if self.flow is None:
            return None
        return self.flow.select(self.layout.choice.new_tensor([restart])).requires_grad_(False)

    @property
    def movable(self) -> Tensor:
        """The environments that may have offsets: all but the one that those are measured from."""
        return torch.arange(len(self.layout.choice), device=self.layout.choice.device) != (self.layout.observational or 0)


def _matching(offsets: Tensor, moments: Moments, layout: Layout) -> Parameters:
    n, left_alone = layout.n, ~layout.targets
    mean, covariance = (x[0] for x in moments.gaussians())
    noise = noise_terms(moments, layout, discount(moments))
    head = to_latents(noise, covariance, layout)
    head = head * (noise @ head.inverse()).diagonal()[:, None]
    counts = left_alone * moments.scatter[0, :, -1, -1:] + 1e-9
    usual = ((noise @ mean)[..., 0] * counts).sum(0) / counts.sum(0)
    head = torch.cat([head, -(head @ torch.linalg.solve(noise, usual))[:, None]], 1)
    weights = (torch.eye(n).to(head) - noise @ head[:, :n].inverse()).fill_diagonal_(0)
    drift = head.new_zeros(len(mean), n, n + 1)
    interventions = marginals(moments.after(head[None]).scatter[0])
    return Parameters(head, head.new_zeros(n), head.new_zeros(1), weights, interventions, drift, offsets.double(), drift[:, 0, :0])


def marginals(scatter: Tensor) -> Tensor:
    """(E, n, 2): each latent's intervention, were it the target, from the latents' (E, n + 1, n + 1) scatter."""
    mean, covariance = Moments(scatter, scatter.new_zeros(())).gaussians()
    slope = covariance.diagonal(dim1=-2, dim2=-1).rsqrt()
    return torch.stack([slope.log(), mean[..., 0] * slope], -1)


def discount(moments: Moments) -> float:
    """How many rows count as one in the search for a start, where a warm flow's error must not pass for a target."""
    return 4 + moments.scatter[0, :, -1, -1].max().item() / 1250
