"""The evidence for each latent's parent sets, when there are too many graphs to fit a head to each.

Holding the head fixed would overstate it: a latent is pinned down by its own experiments alone, which are few
of the rows. So the log-likelihood is expanded to second order around one graph's fit, in the head and all
weights, and whatever is not at issue is integrated out.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model import conjugate
from ..._model.conjugate import WEIGHT_SCALE
from ..._model.linear import active

RIDGE = 1e-6  # for the mechanism of a latent that no environment leaves alone
HEAD_PRECISION = 1.0  # of a change in the head; it matters only where the data leave the head open


@dataclass(frozen=True)
class Curvature:
    """For each latent, the log-likelihood of its n weights w in units of its noise: slope·w − ½ w·precision·w.

    The other latents keep their parents. Attributes are (n, n) and (n, n, n), with the latent first.
    """

    slope: Tensor
    precision: Tensor

    @classmethod
    def around(cls, scatter: Tensor, graph: Tensor, targets: Tensor) -> Self:
        """From the (E, n + 1, n + 1) tempered scatter of latents whose head was fitted to this graph."""
        n = len(graph)
        base, slope, precision = _expansion(scatter, graph, targets)
        head, own = _places(n, slope.device)
        slope, precision = _integrate_out(slope, precision, head, own)

        place = torch.arange(n * (n + 1), device=slope.device).view(n, n + 1)
        slopes, precisions = [], []
        for j in range(n):
            others = _in_use(graph)
            others[j, :n] = torch.arange(n, device=graph.device) == j
            g, f = _integrate_out(slope, precision, place[others], place[j, :n])
            slopes.append(g + f @ (base[j, :n] * graph[:, j]))  # measured from no weights at all
            precisions.append(f)
        return cls(torch.stack(slopes).cpu(), torch.stack(precisions).cpu())

    def log_evidence(self, parents: Tensor) -> Tensor:
        """(K, n), relative to having none, where row j of the (K, n, n) booleans holds j's parents."""
        width = max(1, int(parents.sum(-1).max()))
        used, members = parents.to(self.slope).topk(width)
        latent = torch.arange(len(self.slope), device=members.device)[:, None]
        slope = WEIGHT_SCALE * self.slope[latent, members] * used
        precision = self.precision[latent[..., None], members[..., None], members[..., None, :]]
        precision = WEIGHT_SCALE**2 * precision * (used[..., None] * used[..., None, :])
        factor = torch.linalg.cholesky(precision + torch.eye(width).to(precision))
        whitened = torch.linalg.solve_triangular(factor, slope[..., None], upper=False)[..., 0]
        return (whitened.square() / 2 - factor.diagonal(dim1=-2, dim2=-1).log()).sum(-1)


@dataclass(frozen=True)
class HeadDoubt:
    """The same expansion's information, in a change of the head and of the base noise map."""

    precision: Tensor

    @classmethod
    def around(cls, scatter: Tensor, graph: Tensor, targets: Tensor) -> Self:
        return cls(_expansion(scatter, graph, targets)[2])

    def draw(self, graph: Tensor, count: int) -> Tensor:
        """(count, n, n) draws of A, for latents z + A z, with a graph's mechanisms integrated out."""
        n = len(graph)
        head, own = _places(n, graph.device)
        precision = _integrate_out(self.precision[0], self.precision, own[_in_use(graph).flatten()], head)[1]
        factor = torch.linalg.cholesky(precision)
        draws = torch.linalg.solve_triangular(factor.T, torch.randn(len(head), count).to(factor), upper=True)
        return draws.new_zeros(count, n * n).index_copy(1, head, draws.T).view(count, n, n)


def _expansion(scatter: Tensor, graph: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The base noise map; and the gradient and the information, in a change of the head and of that map."""
    base, by_environment = _noise_maps(scatter, graph, targets)
    n = len(graph)
    head, own = _places(n, graph.device)
    slope = scatter.new_zeros(n * n + len(own))
    precision = slope.index_fill(0, head, HEAD_PRECISION).index_fill(0, own, RIDGE).diag()
    for each in zip(by_environment, scatter, targets, strict=True):
        gradient, information = _expand(*each)
        slope, precision = slope + gradient, precision + information
    return base, slope, precision


def _places(n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Of the head's change, and of the noise map's.

    A latent's scale is a convention, so it stays: shrinking a parent would excuse any weight on it.
    """
    head = torch.arange(n * n, device=device)
    return head[head % (n + 1) > 0], n * n + torch.arange(n * (n + 1), device=device)


def _in_use(graph: Tensor) -> Tensor:
    """Which entries of the (n, n + 1) noise map a graph leaves free."""
    return active(graph) | torch.eye(len(graph), len(graph) + 1, dtype=torch.bool, device=graph.device)


def _noise_maps(scatter: Tensor, graph: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The (n, n + 1) map from the latents and a 1 to standard noise: without targets, and in each environment."""
    guide = conjugate.posterior(scatter[None], graph[None], targets).requires_grad_(False)
    n = len(graph)
    eye = torch.eye(n, n + 1).to(scatter)
    base = (eye - guide.coefficients[0]) * (guide.log_precision[0].T / 2).exp()
    intervened = eye - pad(guide.intervened_mean[0, ..., None], (n, 0))
    intervened = intervened * (guide.intervened_log_precision[0, ..., None] / 2).exp()
    return base, torch.where(targets[..., None], intervened, base)


def _expand(noise_map: Tensor, scatter: Tensor, targeted: Tensor) -> tuple[Tensor, Tensor]:
    """One environment's gradient and Fisher information, in a change of the head and of the base noise map.

    Each moves the noise by K ε + k. A row then gains tr K − εᵀ(K ε + k), less ½ (‖K‖² + tr K² + ‖k‖²) on average.
    """
    n, rows = len(noise_map), scatter[-1, -1]
    eye = torch.eye(n + 1).to(scatter)
    back = torch.cat([noise_map, eye[n:]]).inverse().T.contiguous()
    alone = torch.kron(targeted.to(back).diag(), back)[
        :, (targeted[:, None] & (eye[:n] + eye[n] > 0)).flatten()
    ]
    head = torch.kron(noise_map[:, :n].contiguous(), back[:, :n].contiguous())
    jacobian = torch.cat([head, torch.kron((~targeted).to(back).diag(), back), alone], 1)

    change = jacobian.view(n, n + 1, -1)
    transposed = pad(change[:, :n].transpose(0, 1), (0, 0, 0, 1)).flatten(0, 1)
    second = noise_map @ scatter @ torch.cat([noise_map, eye[n:]]).T
    slope = (rows * eye[:n] - second).flatten() @ jacobian
    precision = rows * jacobian.T @ (jacobian + transposed)
    place = torch.arange(len(slope), device=slope.device)
    shared = len(slope) - alone.shape[1]
    return _integrate_out(slope, precision, place[shared:], place[:shared])


def _integrate_out(slope: Tensor, precision: Tensor, gone: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    coupling = precision[gone][:, kept]
    response = torch.linalg.solve(precision[gone][:, gone], coupling)
    return slope[kept] - slope[gone] @ response, precision[kept][:, kept] - coupling.T @ response
