"""The optimiser of every stochastic stage."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
MEMORY = 0.98
REFRESH = 10  # steps between eigendecompositions
WIDEST = 256  # a longer side of a matrix keeps its own basis, as its covariance would cost too much
CLIP = 2.0  # times the running norm of a copy's gradient


class Soap:
    """Adam in the eigenbasis of each matrix's gradient covariances (SOAP; Vyas et al., 2024).

    Mixings squeeze the data onto thin curved sheets, which makes the loss too ill-conditioned for Adam.
    Parameters are (copies, ..., a, b), and copies never affect each other: each is clipped on its own, and skips
    a step whose gradient is not finite.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        self.stacks = [_Stack(group) for group in by_shape.values()]
        self.steps = 0
        self.usual_norm = self.stacks[0].mean.new_zeros(self.stacks[0].mean.shape[1])

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move the parameters along their gradients, and clear those."""
        self.steps += 1
        gradients = [stack.take_gradient() for stack in self.stacks]
        norm = torch.stack([gradient.square().flatten(2).sum((0, 2)) for gradient in gradients]).sum(0).sqrt()
        usable = norm.isfinite() & (norm > 0)
        usual = torch.where(self.usual_norm > 0, self.usual_norm, norm)
        clipped = norm.minimum(CLIP * usual)
        self.usual_norm = torch.where(usable, usual.lerp(clipped, 0.05), self.usual_norm)
        for stack, gradient in zip(self.stacks, gradients, strict=True):
            scaled = torch.where(usable[:, None], gradient.flatten(2) * (clipped / norm)[:, None], 0)
            stack.step(scaled.view_as(gradient), rate, self.steps)


class _Stack:
    """Parameters of one shape, updated together: at these sizes the number of operations is the cost."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.mean = torch.zeros_like(torch.stack(parameters))
        self.square = torch.zeros_like(self.mean)
        self.left, self.right = _Basis(self.mean), _Basis(self.mean.mT)

    def take_gradient(self) -> Tensor:
        gradient = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        for parameter in self.parameters:
            parameter.grad = None
        return gradient

    def step(self, gradient: Tensor, rate: float, steps: int) -> None:
        self.left.observe(gradient)
        self.right.observe(gradient.mT)
        if steps % (REFRESH if steps < 100 else 4 * REFRESH) == 1:
            self.square = self.right.refresh(self.left.refresh(self.square).mT).mT
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.lerp_(self._rotated(gradient).square(), 1 - MEMORY)
        spread = (self.square / (1 - MEMORY**steps)).sqrt() + 1e-8
        update = self.right.back(self.left.back(self._rotated(self.mean) / spread).mT).mT
        for parameter, change in zip(self.parameters, update, strict=True):
            parameter.sub_(change, alpha=rate / (1 - MOMENTUM**steps))

    def _rotated(self, matrix: Tensor) -> Tensor:
        return self.right.into(self.left.into(matrix).mT).mT


class _Basis:
    """The eigenvectors of a gradient's covariance between its rows; None if it has too many."""

    def __init__(self, zeros: Tensor) -> None:
        self.covariance = zeros @ zeros.mT if zeros.shape[-2] <= WIDEST else None
        self.vectors = None if self.covariance is None else _eigenvectors(self.covariance)

    def observe(self, gradient: Tensor) -> None:
        if self.covariance is not None:
            self.covariance.lerp_(gradient @ gradient.mT, 1 - MEMORY)

    def refresh(self, square: Tensor) -> Tensor:
        """Take the present eigenvectors, and carry the mean squares over to them."""
        if self.covariance is None or self.vectors is None:
            return square
        former, self.vectors = self.vectors, _eigenvectors(self.covariance)
        return (self.vectors.mT @ former).square() @ square

    def into(self, matrix: Tensor) -> Tensor:
        return matrix if self.vectors is None else self.vectors.mT @ matrix

    def back(self, matrix: Tensor) -> Tensor:
        return matrix if self.vectors is None else self.vectors @ matrix


def _eigenvectors(covariance: Tensor) -> Tensor:
    return torch.linalg.eigh(covariance.double())[1].to(covariance.dtype)
