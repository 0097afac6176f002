"""Many small smooth problems, minimised side by side."""

from collections.abc import Callable

import torch
from torch import Tensor


def minimise(loss: Callable[[Tensor, Tensor], Tensor], start: Tensor, tolerance: float, steps: int) -> Tensor:
    """BFGS with backtracking, from (K, p) starts. ``loss(x, which)`` evaluates the problems ``which`` at x.

    A problem stops when a full step promises less than ``tolerance``.
    """

    def evaluate(point: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            value = loss(point.requires_grad_(), which)
            return value.detach(), torch.autograd.grad(value.sum(), point)[0]

    x = start.clone()
    live = torch.arange(len(x), device=x.device)
    value, gradient = evaluate(x[live], live)
    inverse = torch.eye(x.shape[1]).to(x).repeat(len(x), 1, 1)
    length = torch.ones_like(value)
    for _ in range(steps):
        direction = -(gradient[:, None] @ inverse)[:, 0]
        slope = (direction * gradient).sum(-1)
        going = (-slope > tolerance) & (length > 1e-8)
        if not going.all():
            kept = going.nonzero()[:, 0]
            live, value, gradient, inverse, length, direction, slope = (
                state.index_select(0, kept)
                for state in (live, value, gradient, inverse, length, direction, slope)
            )
        if not len(live):
            break
        length = length.minimum(0.5 / direction.norm(dim=-1))
        move = length[:, None] * direction
        new_value, new_gradient = evaluate(x[live] + move, live)
        accepted = new_value <= value + 1e-4 * length * slope

        change = new_gradient - gradient
        curvature = (move * change).sum(-1, keepdim=True)
        scaled, response = move / curvature, (change[:, None] @ inverse)[:, 0]
        other = scaled * (curvature + (change * response).sum(-1, keepdim=True)) / 2 - response
        a, b = (torch.where(accepted[:, None] & (curvature > 0), each, 0) for each in (scaled, other))
        inverse.addcmul_(a[..., None], b[:, None]).addcmul_(b[..., None], a[:, None])
        x[live] += move * accepted[:, None]
        value = torch.where(accepted, new_value, value)
        gradient = torch.where(accepted[:, None], new_gradient, gradient)
        length = torch.where(accepted, 1.0, length / 4)
    return x
