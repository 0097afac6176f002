"""A prior over codes that holds for any graph."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from ...._model.flow import MarginalFlow, through
from ...layout import Layout
from ...moments import Moments


class NoiseTerms(nn.Module):
    """An affine map takes each environment's codes to a standard normal.

    The environments share its rows but for their targets', as in :mod:`..targets`.
    """

    targets: Tensor

    def __init__(self, shared: Tensor, own: Tensor, targets: Tensor) -> None:
        super().__init__()
        self.shared, self.own = (nn.Parameter(x[None].float().contiguous()) for x in (shared, own))
        self.register_buffer("targets", targets)

    @classmethod
    def free(cls, moments: Moments) -> Self:
        """Any Gaussian for each environment."""
        mean, covariance = (x[0] for x in moments.gaussians())
        own = _centred(torch.linalg.cholesky(covariance).inverse(), mean)
        return cls(own[0], own, torch.ones_like(mean[..., 0], dtype=torch.bool))

    @classmethod
    def targeted(cls, moments: Moments, layout: Layout, shared: Tensor) -> Self:
        """From the (n, n) map to the usual noise terms."""
        mean, covariance = (x[0] for x in moments.gaussians())
        precision = (shared @ covariance @ shared.T).inverse()
        both = layout.targets[:, :, None] & layout.targets[:, None]
        # Two targets are whitened together.
        block = torch.where(both, precision, torch.eye(layout.n).to(precision))
        own = torch.linalg.solve_triangular(torch.linalg.cholesky(block), precision @ shared, upper=False)
        weights = ~layout.targets * moments.scatter[0, :, -1, -1:] + 1e-9
        centre = ((shared @ mean)[..., 0] * weights).sum(0) / weights.sum(0)
        return cls(torch.cat([shared, -centre[:, None]], 1), _centred(own, mean), layout.targets)

    @property
    def maps(self) -> Tensor:
        """(E, n, n + 1)."""
        return torch.where(self.targets[..., None], self.own[0], self.shared)

    def log_prob(self, codes: Tensor) -> Tensor:
        """Of (..., environments, rows, n) codes."""
        maps = self.maps
        noise = codes @ maps[..., :-1].mT + maps[:, None, :, -1]
        log_det = torch.linalg.slogdet(maps[..., :-1])[1][:, None]
        return log_det - (noise.square() + math.log(2 * math.pi)).sum(-1) / 2


class CodePrior(nn.Module):
    """A marginal flow, and then the noise terms."""

    def __init__(self, flow: MarginalFlow, terms: NoiseTerms) -> None:
        super().__init__()
        self.flow, self.terms = flow, terms

    def log_prob(self, codes: Tensor) -> Tensor:
        """Of (..., environments, rows, n) codes."""
        y, log_det = through(self.flow, codes)
        return self.terms.log_prob(y) + log_det


def _centred(linear: Tensor, mean: Tensor) -> Tensor:
    return torch.cat([linear, -linear @ mean], -1)
