"""The optimiser of every stochastic stage."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.linalg import vector_norm

MOMENTUM, MEMORY = 0.9, 0.96  # of the mean gradient and of its squares. Longer ones slow a flow down
REFRESH = 3  # a budget: steps between eigendecompositions at first, and four times as many later
WIDEST = 256  # a budget: a longer side of a matrix keeps its own basis, as its covariance would cost too much
CLIP = 2.0  # times the running norm of a copy's gradient, so that only an unusual batch is clipped


class Soap:
    """Adam in the eigenbasis of each matrix's gradient covariances (SOAP; Vyas et al., 2024).

    Mixings squeeze the data onto thin curved sheets, which makes the loss too ill-conditioned for Adam.
    Parameters are (copies, ..., a, b), and copies never affect each other: each is clipped on its own, and skips
    a step whose gradient is not finite.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape[-2:]].append(parameter)
        self.stacks = [_Stack(group) for group in by_shape.values()]
        self.steps = 0
        self.usual_norm = self.stacks[0].mean.new_zeros(len(self.stacks[0].parameters[0]))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move the parameters along their gradients, and clear those."""
        self.steps += 1
        gradients = [stack.take_gradient() for stack in self.stacks]
        norm = vector_norm(torch.stack([vector_norm(gradient, dim=1) for gradient in gradients]), dim=0)
        usable = norm.isfinite() & (norm > 0)
        usual = torch.where(self.usual_norm > 0, self.usual_norm, norm)
        clipped = norm.minimum(CLIP * usual)
        self.usual_norm = torch.where(usable, usual.lerp(clipped, 0.05), self.usual_norm)
        scale = torch.where(usable, clipped / norm, 0)[:, None]
        for stack, gradient in zip(self.stacks, gradients, strict=True):
            stack.step(gradient.mul_(scale).nan_to_num_(0), rate, self.steps)


class _Stack:
    """The matrices of one shape, as one batch: at these sizes the number of operations is the cost.

    The mean and the mean square are kept in the eigenbasis.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.sizes = [p[0].numel() for p in parameters]
        self.mean = torch.zeros_like(_joined(parameters)).view(-1, *parameters[0].shape[-2:])
        self.square = torch.zeros_like(self.mean)
        self.left, self.right = _Basis(self.mean), _Basis(self.mean.mT)

    def take_gradient(self) -> Tensor:
        """(copies, entries)."""
        gradient = _joined([torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        for parameter in self.parameters:
            parameter.grad = None
        return gradient

    def step(self, gradient: Tensor, rate: float, steps: int) -> None:
        gradient = gradient.view_as(self.mean)
        self.left.observe(gradient)
        self.right.observe(gradient.mT)
        if steps % (REFRESH if steps < 100 else 4 * REFRESH) == 1:
            left, right = self.left.refresh(), self.right.refresh()
            self.mean = _between(left, self.mean, right)
            self.square = _between(_squared(left), self.square, _squared(right))
        rotated = _between(self.left.vectors, gradient, self.right.vectors)
        self.mean.lerp_(rotated, 1 - MOMENTUM)
        self.square.lerp_(rotated.square(), 1 - MEMORY)
        bias = (1 - MEMORY**steps) ** 0.5
        update = _between(
            self.left.inverse, self.mean / self.square.sqrt().add_(1e-8 * bias), self.right.inverse
        )
        changes = update.view(-1, sum(self.sizes)).split_with_sizes(self.sizes, 1)
        for parameter, change in zip(self.parameters, changes, strict=True):
            parameter.sub_(change.view_as(parameter), alpha=rate * bias / (1 - MOMENTUM**steps))


class _Basis:
    """The eigenvectors of a gradient's covariance between its rows; None if it has too many."""

    def __init__(self, zeros: Tensor) -> None:
        self.covariance = zeros @ zeros.mT if zeros.shape[-2] <= WIDEST else None
        self.vectors = None if self.covariance is None else _eigenvectors(self.covariance)
        self.inverse = None if self.vectors is None else self.vectors.mT

    def observe(self, gradient: Tensor) -> None:
        if self.covariance is not None:
            self.covariance.baddbmm_(gradient, gradient.mT, beta=MEMORY, alpha=1 - MEMORY)

    def refresh(self) -> Tensor | None:
        """Take the present eigenvectors, and return them in terms of the former."""
        if self.covariance is None or self.inverse is None:
            return None
        self.vectors = _eigenvectors(self.covariance)
        turn, self.inverse = self.inverse @ self.vectors, self.vectors.mT
        return turn


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([each.flatten(1) for each in tensors], 1)


def _between(left: Tensor | None, matrix: Tensor, right: Tensor | None) -> Tensor:
    """leftᵀ · matrix · right, where None is the identity."""
    matrix = matrix if left is None else left.mT.bmm(matrix)
    return matrix if right is None else matrix.bmm(right)


def _squared(turn: Tensor | None) -> Tensor | None:
    return None if turn is None else turn.square()


def _eigenvectors(covariance: Tensor) -> Tensor:
    return torch.linalg.eigh(covariance.double())[1].to(covariance.dtype)
