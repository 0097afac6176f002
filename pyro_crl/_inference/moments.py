"""All that linear Gaussian hypotheses need to know of a flow's output."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from scipy.stats import beta
from torch import Tensor
from torch.nn.functional import pad

from .._model.flow import Flow
from .rows import Rows

SIGNIFICANCE = 1e-3  # the number of Gaussian rows that are expected to be called stray in an environment
PASSES = 3  # of the search for stray rows; a budget


@dataclass(frozen=True)
class Moments:
    """For each of C flows, in float64: sums over the rows of each environment.

    Attributes:
        scatter: (C, E, n + 1, n + 1), the sum of u uᵀ, where u is the flow's output followed by a 1.
        log_det: (C,), the flow's log-determinant summed over all rows.
    """

    scatter: Tensor
    log_det: Tensor

    @classmethod
    def of(cls, y: Tensor, log_det: Tensor | None, rows: Rows) -> "Moments":
        """From a flow's (C, n, N) output and (C, N) log-determinants on these rows; None without a flow."""
        log_det = y.new_zeros(len(y), 1) if log_det is None else log_det
        parts = rows.by_environment(pad(y.double(), (0, 0, 0, 1), value=1.0))
        return cls(torch.stack([u @ u.mT for u in parts], 1), log_det.double().sum(-1))

    @classmethod
    def joined(cls, parts: list["Moments"]) -> "Moments":
        """Of all the parts' flows."""
        return cls(torch.cat([part.scatter for part in parts]), torch.cat([part.log_det for part in parts]))

    def __getitem__(self, copy: Tensor | slice) -> "Moments":
        return Moments(self.scatter[copy], self.log_det[copy])

    def after(self, heads: Tensor) -> "Moments":
        """The moments of z = H y + b, for (C, n, n + 1) heads."""
        last = pad(torch.zeros_like(heads[:, :1, :-1]), (0, 1), value=1.0)
        full = torch.cat([heads, last], 1).mT
        rows = self.scatter[..., -1, -1].sum(-1)
        log_det = self.log_det + rows * torch.linalg.slogdet(heads[..., :-1])[1]
        # Each product covers all environments, as many tiny ones are slow.
        half = (self.scatter.flatten(1, 2) @ full).unflatten(1, self.scatter.shape[1:3])
        return Moments((half.mT.flatten(1, 2) @ full).view_as(half), log_det)

    def gaussians(self) -> tuple[Tensor, Tensor]:
        """Each environment's (C, E, n, 1) mean and (C, E, n, n) covariance."""
        second = self.scatter / self.scatter[..., -1:, -1:]
        mean = second[..., :-1, -1:]
        return mean, second[..., :-1, :-1] - mean @ mean.mT

    def distances(self, y: Tensor, rows: Rows) -> Tensor:
        """The (C, N) squared Mahalanobis distance of each row from its environment's Gaussian."""
        mean, covariance = self.gaussians()
        factor = torch.linalg.cholesky_ex(covariance)[0]
        noise = [
            torch.linalg.solve_triangular(factor[:, e], part - mean[:, e], upper=False)
            for e, part in enumerate(rows.by_environment(y))
        ]
        return torch.cat(noise, -1).square().sum(1)


def nearest_plane(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """By least squares, for (rows, n) inputs and (rows, d) outputs: the (d, n) slopes, and the residuals."""
    inputs = pad(inputs, (0, 1), value=1.0)
    plane = torch.linalg.solve(inputs.T @ inputs, inputs.T @ outputs)
    return plane[:-1].T, outputs - inputs @ plane


@torch.no_grad()
def measure(flow: Flow, rows: Rows, offsets: Tensor | None = None) -> tuple[Moments, Tensor]:
    """The flows' moments, and a mask of the rows that they are taken over.

    A row that any flow sends further out than a Gaussian would is left out for all of them. It shows an
    error in the row or in the flow's tail, and alone could outweigh the evidence for an edge.
    """
    batches = flow.batches(len(rows.values))
    values = rows.values.new_empty(
        flow.copies, flow.n + 1, len(rows.values)
    )  # one block leaves no holes in the heap
    y, log_det, kept = values[:, :-1], values[:, -1], torch.ones_like(rows.held_out)
    for copies in batches:
        codes = rows.values if offsets is None else rows.values - offsets[copies][:, rows.environment].to(y)
        y[copies], log_det[copies] = flow(codes.mT, copies)

    def parts() -> Iterator[tuple[Tensor, Tensor, Rows]]:
        return ((y[copies][..., kept], log_det[copies][:, kept], rows[kept]) for copies in batches)

    for _ in range(PASSES):  # a very wild row hides the less wild, by inflating the covariance
        stray = torch.stack([_stray(*part) for part in parts()]).any(0)
        if not stray.any():
            break
        kept = kept.masked_scatter(kept, ~stray)
    return Moments.joined([Moments.of(*part) for part in parts()]), kept


def _stray(y: Tensor, log_det: Tensor, rows: Rows) -> Tensor:
    n, sizes = y.shape[1], rows.sizes.cpu().numpy()
    # The exact null distribution, for a row that is among those that its Gaussian was fitted to.
    limit = (sizes - 1) * beta.isf(SIGNIFICANCE / sizes, n / 2, (sizes - n - 1) / 2)
    distances = Moments.of(y, log_det, rows).distances(y, rows)
    return (distances > torch.as_tensor(limit, device=y.device)[rows.environment]).any(0)
