"""The Laplace approximation of the latents' affine head, for fits that keep no draws of their own."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._model import conjugate
from .._model.linear import active

RIDGE = 1e-6  # a tolerance, for the mechanism of a latent that no environment leaves alone
# Of the prior on a change in the head; it matters only where the data leave the head open.
HEAD_PRECISION = 1.0


@dataclass(frozen=True)
class HeadDoubt:
    """The information in a change of the head and of the base noise map."""

    precision: Tensor

    @classmethod
    def around(cls, scatter: Tensor, graph: Tensor, targets: Tensor) -> Self:
        return cls(_information(scatter, graph, targets))

    def draw(self, graph: Tensor, count: int) -> Tensor:
        """(count, n, n) draws of A, for latents z + A z, with a graph's mechanisms integrated out."""
        n = len(graph)
        head, own = _places(n, graph.device)
        precision = _integrate_out(self.precision, own[_in_use(graph).flatten()], head)
        factor = torch.linalg.cholesky(precision)
        draws = torch.linalg.solve_triangular(factor.T, torch.randn(len(head), count).to(factor), upper=True)
        return draws.new_zeros(count, n * n).index_copy(1, head, draws.T).view(count, n, n)


def _information(scatter: Tensor, graph: Tensor, targets: Tensor) -> Tensor:
    n = len(graph)
    head, own = _places(n, graph.device)
    precision = (
        scatter.new_zeros(n * n + len(own))
        .index_fill(0, head, HEAD_PRECISION)
        .index_fill(0, own, RIDGE)
        .diag()
    )
    for each in zip(_noise_maps(scatter, graph, targets), scatter[:, -1, -1], targets, strict=True):
        precision = precision + _expand(*each)
    return precision


def _places(n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Of the head's change, and of the noise map's.

    A latent's scale is a convention, so it stays: shrinking a parent would excuse any weight on it.
    """
    head = torch.arange(n * n, device=device)
    return head[head % (n + 1) > 0], n * n + torch.arange(n * (n + 1), device=device)


def _in_use(graph: Tensor) -> Tensor:
    """Which entries of the (n, n + 1) noise map a graph leaves free."""
    return active(graph) | torch.eye(len(graph), len(graph) + 1, dtype=torch.bool, device=graph.device)


def _noise_maps(scatter: Tensor, graph: Tensor, targets: Tensor) -> Tensor:
    """Each environment's (n, n + 1) map from the latents and a 1 to standard noise."""
    guide = conjugate.posterior(scatter[None], graph[None], targets).requires_grad_(False)
    n = len(graph)
    eye = torch.eye(n, n + 1).to(scatter)
    base = (eye - guide.coefficients[0]) * (guide.log_precision[0].T / 2).exp()
    intervened = eye - pad(guide.intervened_mean[0, ..., None], (n, 0))
    intervened = intervened * (guide.intervened_log_precision[0, ..., None] / 2).exp()
    return torch.where(targets[..., None], intervened, base)


def _expand(noise_map: Tensor, rows: Tensor, targeted: Tensor) -> Tensor:
    """One environment's Fisher information, in a change of the head and of the base noise map.

    Each moves the noise by K ε + k. A row then gains tr K − εᵀ(K ε + k), less ½ (‖K‖² + tr K² + ‖k‖²) on average.
    """
    n = len(noise_map)
    eye = torch.eye(n + 1).to(noise_map)
    back = torch.cat([noise_map, eye[n:]]).inverse().T.contiguous()
    alone = torch.kron(targeted.to(back).diag(), back)[
        :, (targeted[:, None] & (eye[:n] + eye[n] > 0)).flatten()
    ]
    head = torch.kron(noise_map[:, :n].contiguous(), back[:, :n].contiguous())
    jacobian = torch.cat([head, torch.kron((~targeted).to(back).diag(), back), alone], 1)

    change = jacobian.view(n, n + 1, -1)
    transposed = pad(change[:, :n].transpose(0, 1), (0, 0, 0, 1)).flatten(0, 1)
    precision = rows * jacobian.T @ (jacobian + transposed)
    place = torch.arange(len(precision), device=precision.device)
    shared = len(precision) - alone.shape[1]
    return _integrate_out(precision, place[shared:], place[:shared])


def _integrate_out(precision: Tensor, gone: Tensor, kept: Tensor) -> Tensor:
    coupling = precision[gone][:, kept]
    response = torch.linalg.solve(precision[gone][:, gone], coupling)
    return precision[kept][:, kept] - coupling.T @ response
