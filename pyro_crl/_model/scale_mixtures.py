"""Mixtures of centred normals. With such a prior on its coefficients, a graph's evidence is a Gaussian integral."""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MixtureSameFamily, Normal

OFF = 1e-3  # the scale of a coefficient that is off. It is not 0, so that the prior has a density
# Budgets of the mixture that stands for another law: its components, the values at which they are compared, and the
# steps of EM.
COMPONENTS, NODES, STEPS = 5, 120, 60


class ScaleMixture(dist.TorchDistribution):
    """Centred normals with (..., components) scales. Pyro's automatic guides can't take torch's own mixture."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}
    support = dist.constraints.real

    def __init__(self, scales: Tensor, shares: Tensor) -> None:
        self.scales, self.shares = torch.broadcast_tensors(scales, shares)
        super().__init__(self.scales.shape[:-1], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.scales[..., 0])

    @property
    def variance(self) -> Tensor:
        return (self.shares * self.scales.square()).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        terms = (self.shares / self.scales).log() - (value[..., None] / self.scales).square() / 2
        return terms.logsumexp(-1) - math.log(2 * math.pi) / 2

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        chosen = dist.Categorical(self.shares).sample(torch.Size(sample_shape))[..., None]
        scales = self.scales.expand(*shape, -1).gather(-1, chosen)[..., 0]
        return scales * torch.randn_like(scales)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "ScaleMixture":  # type: ignore[override]
        return ScaleMixture(self.scales.expand(*batch_shape, -1), self.shares)

    def on(self) -> "ScaleMixture":
        """The law of a coefficient that is known not to be off."""
        shares = self.shares * (self.scales > 2 * OFF) + torch.finfo(self.shares.dtype).tiny
        return ScaleMixture(self.scales, shares / shares.sum(-1, keepdim=True))


class BlockMixture(dist.TorchDistribution):
    """(G, B) normals, of which each row shares one scale from its own mixture among G."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}
    support = dist.constraints.independent(dist.constraints.real, 2)

    def __init__(self, rows: ScaleMixture, size: int) -> None:
        self.rows = rows
        super().__init__(torch.Size(), torch.Size([*rows.batch_shape, size]), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.rows.scales.new_zeros(self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        variances, squares = self.rows.scales.square(), value.square().sum(-1, keepdim=True)
        normals = -(value.shape[-1] * (2 * math.pi * variances).log() + squares / variances) / 2
        return (self.rows.shares.log() + normals).logsumexp(-1).sum(-1)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, scales = self.shape(torch.Size(sample_shape)), self.rows.scales
        if not shape.numel():
            return scales.new_zeros(shape)
        chosen = dist.Categorical(self.rows.shares).sample(torch.Size(sample_shape))[..., None]
        return scales.expand(*shape[:-1], -1).gather(-1, chosen) * scales.new_empty(shape).normal_()


def entries_of(law: Distribution) -> Distribution:
    """The law of a site's single entries, which broadcasts against its value."""
    while isinstance(law, Independent | dist.torch_distribution.ExpandedDistribution):
        law = law.base_dist
    return (
        ScaleMixture(law.rows.scales[:, None], law.rows.shares[:, None])
        if isinstance(law, BlockMixture)
        else law
    )


def as_scale_mixture(name: str, law: Distribution, like: Tensor) -> ScaleMixture:
    """The law itself if it is such a mixture, or else the closest one, on the device of ``like``."""
    if isinstance(law, ScaleMixture):
        return law
    if isinstance(law, Normal) and not law.loc.any():
        return ScaleMixture(law.scale[..., None].to(like), like.new_ones(1))
    if isinstance(law, MixtureSameFamily):
        normals = law.component_distribution
        if isinstance(normals, Normal) and not normals.loc.any():
            return ScaleMixture(normals.scale.to(like), law.mixture_distribution.probs.to(like))
    nodes = torch.logspace(-4, 3, NODES).to(like).view(-1, *[1] * len(law.batch_shape))
    log_density = law.log_prob(nodes)
    if not torch.allclose(log_density.exp(), law.log_prob(-nodes).exp(), atol=1e-4):
        raise ValueError(
            f"The prior of {name!r} is not symmetric about 0. The sign of a latent is a convention, so that of an "
            "effect can't be known beforehand. Give it a symmetric prior."
        )
    masses, squares = (log_density + nodes.log()).softmax(0)[..., None], nodes.square()[..., None]
    variances = (masses * squares.log()).sum(0).exp() * torch.logspace(-1, 2, COMPONENTS).to(like)
    shares = torch.full_like(variances, 1 / COMPONENTS)
    for _ in range(STEPS):
        weights = masses * (shares.log() - (variances.log() + squares / variances) / 2).softmax(-1) + 1e-20
        shares, variances = weights.sum(0), (weights * squares).sum(0) / weights.sum(0)
    return ScaleMixture(variances.sqrt(), shares)
