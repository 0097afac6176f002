"""The steps from independent noise terms to the latents, as torch transforms."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from .scm import SCM


def times(matrix: Tensor, rows: Tensor) -> Tensor:
    """Apply matrices to (..., rows, n) vectors: one that is (n, n), or (..., 1, n, n), or one for each row."""
    if matrix.dim() > 2 and matrix.shape[-3] > 1:
        return (matrix * rows[..., None, :]).sum(-1)
    return rows @ (matrix.squeeze(-3) if matrix.dim() > 2 else matrix).mT


class _OfVectors(Transform):
    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = shape

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.broadcast_shapes(shape, self.shape)

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return self.forward_shape(shape)


class Colouring(_OfVectors):
    """The map whose inverse is ``whitening`` · y + ``shift``, for a lower triangular matrix."""

    def __init__(self, whitening: Tensor, shift: Tensor | float = 0.0) -> None:
        super().__init__(whitening.shape[:-1])
        self.whitening, self.shift = whitening, shift

    @classmethod
    def to_covariance(cls, covariance: Tensor) -> "Colouring":
        """The map that gives standard terms this covariance. One that is not positive definite gives the identity."""
        eye = torch.eye(covariance.shape[-1]).to(covariance)
        failed = torch.linalg.cholesky_ex(covariance.detach())[1][..., None, None] > 0
        root = torch.linalg.cholesky_ex(torch.where(failed, eye, covariance))[0]
        return cls(torch.linalg.solve_triangular(root, eye, upper=False))

    def _call(self, x: Tensor) -> Tensor:
        return times(self.whitening.inverse(), x - self.shift)

    def _inverse(self, y: Tensor) -> Tensor:
        return times(self.whitening, y) + self.shift

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.whitening.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)


class Solving(_OfVectors):
    """From the noise terms to the latents of an SCM, which takes each term times its sign."""

    def __init__(self, scm: SCM, signs: Tensor) -> None:
        super().__init__(scm.shape())
        self.scm, self.signs = scm, signs
        self._last: tuple[Tensor, Tensor] | None = None

    def _call(self, x: Tensor) -> Tensor:
        return self.scm.solve(x * self.signs)

    def _inverse(self, y: Tensor) -> Tensor:
        noise, log_det = self.scm.unmix(y)
        self._last = y, log_det
        return noise * self.signs

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -(self._last[1] if self._last and self._last[0] is y else self.scm.unmix(y)[1])
