"""A batch of normalizing flows, each from n observed coordinates to n unmixed ones."""

from collections.abc import Sequence
from itertools import chain
from typing import Self, cast

import torch
from torch import Tensor, nn

from .graphs import MAX_FULL
from .layers import Affine, Coupling, Layer, QuantileSpline, Spline, Whitening
from .maps import Map

BLOCKS = 4  # a budget: the time of a step is linear in it
UNCOUPLED_BLOCKS = 16  # beyond MAX_FULL latents, where couplings learn less in the same time than depth does
ROWS_AT_ONCE = 1 << 16  # summed over copies; bounds the memory of a pass over a whole data set
VALUES_AT_ONCE = 1 << 22  # likewise, of its output


class Flow(nn.Module):
    """A spline of each column and a whitening, then blocks of affine map, spline and coupling.

    Values are (C, n, rows), and ``copy`` holds the C indices of the copies to apply.
    """

    def __init__(self, copies: int, n: int, blocks: int | None = None) -> None:
        super().__init__()
        self.copies, self.n = copies, n
        self.blocks = blocks or (BLOCKS if n <= MAX_FULL else UNCOUPLED_BLOCKS)
        self.columns, self.whitening = QuantileSpline(copies, n), Whitening(copies, n)
        self.affine = Affine(copies, self.blocks, n)
        self.spline = Spline(copies, self.blocks, n, pinned=n > MAX_FULL)  # slopes compound with depth
        if 1 < n <= MAX_FULL:
            self.coupling = Coupling(copies, self.blocks, n)

    @torch.no_grad()
    def adapt(self, x: Tensor, strength: Tensor) -> None:
        """Fit the first two maps to (n, rows) data. See :meth:`QuantileSpline.adapt` for ``strength``."""
        x = x.expand(self.copies, -1, -1)
        self.columns.adapt(x, strength)
        (spline,) = self.columns.maps(torch.arange(self.copies, device=x.device))
        self.whitening.adapt(spline(x)[0])

    def forward(self, x: Tensor, copy: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The new values and their (C, rows) log-determinants.

        (n, rows) values are shared by the copies, and no ``copy`` means all of them.
        """
        if copy is None:
            copy = torch.arange(self.copies, device=x.device)
        x, maps = x.expand(len(copy), -1, -1), self._maps(copy)
        parts = [_through(maps, part) for part in x.split(max(ROWS_AT_ONCE // len(copy), 1024), -1)]
        return torch.cat([y for y, _ in parts], -1), torch.cat([log_det for _, log_det in parts], -1)

    def batches(self, rows: int) -> tuple[Tensor, ...]:
        """The copies, so few at a time that their output on this many rows stays small."""
        copies = torch.arange(self.copies, device=next(self.parameters()).device)
        return copies.split(max(1, VALUES_AT_ONCE // (rows * self.n)))

    def inverse(self, y: Tensor, copy: Tensor) -> Tensor:
        for each in reversed(self._maps(copy)):
            y = each.inverse(y)
        return y

    def penalty(self) -> Tensor:
        """Each copy's negative log-prior, up to a constant."""
        return cast(Tensor, sum(cast(Layer, layer).penalty() for layer in self.children()))

    def select(self, copy: Tensor) -> Self:
        """A new batch made of the given copies, which may repeat."""
        state = {name: value[copy] for name, value in self.state_dict().items()}
        selected = type(self)(len(copy), self.n, self.blocks).to(next(iter(state.values())))
        selected.load_state_dict(state)
        return selected

    @staticmethod
    def joined(flows: Sequence["Flow"]) -> "Flow":
        """A new batch of all their copies."""
        states, like = [flow.state_dict() for flow in flows], flows[0]
        state = {name: torch.cat([each[name] for each in states]) for name in states[0]}
        joined = type(like)(sum(flow.copies for flow in flows), like.n, like.blocks).to(
            next(iter(state.values()))
        )
        joined.load_state_dict(state)
        return joined

    def _maps(self, copy: Tensor) -> list[Map]:
        """In the order of application, which within a block is the order in which the layers were assigned."""
        columns, whitening, *repeated = (cast(Layer, layer).maps(copy) for layer in self.children())
        return list(chain(columns, whitening, *zip(*repeated, strict=True)))


class MarginalFlow(Flow):
    """An affine map, then a spline of each coordinate: all that is left to do behind instruments that bend.

    It gives latents with any marginal laws a normal one, so that the instruments need not bend for that.
    """

    def __init__(self, copies: int, n: int, blocks: int = 1) -> None:
        nn.Module.__init__(self)
        self.copies, self.n, self.blocks = copies, n, blocks
        self.affine, self.spline = Affine(copies, blocks, n), Spline(copies, blocks, n, length=1.0)

    def _maps(self, copy: Tensor) -> list[Map]:
        return list(chain(*zip(self.affine.maps(copy), self.spline.maps(copy), strict=True)))


def through(flow: Flow, codes: Tensor) -> tuple[Tensor, Tensor]:
    """A single flow's output for (..., n) codes, and its log-determinant."""
    y, log_det = flow(codes.flatten(0, -2).T)
    return y[0].T.reshape(codes.shape), log_det[0].view(codes.shape[:-1])


def _through(maps: list[Map], x: Tensor) -> tuple[Tensor, Tensor]:
    total = x.new_zeros(())
    for each in maps:
        x, log_det = each(x)
        total = total + log_det
    return x, total
