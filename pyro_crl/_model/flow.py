"""A batch of normalizing flows, each from n observed coordinates to n unmixed ones."""

from typing import Self, cast

import torch
from torch import Tensor, nn

from .layers import Affine, Coupling, Layer, QuantileSpline, Spline, Whitening

BLOCKS = 4
SHALLOW = 5  # latents, beyond which there are twice as many blocks
ROWS_AT_ONCE = 1 << 16  # summed over copies; bounds the memory of a pass over a whole data set
VALUES_AT_ONCE = 1 << 22  # likewise, of its output


class Flow(Layer):
    """A spline of each column and a whitening, then blocks of affine map, spline and coupling."""

    def __init__(self, copies: int, n: int) -> None:
        super().__init__()
        self.copies, self.n = copies, n
        layers: list[Layer] = [QuantileSpline(copies, n), Whitening(copies, n)]
        for block in range(BLOCKS if n <= SHALLOW else 2 * BLOCKS):
            linear = Affine(copies, n)
            if block:  # reverse the coordinates, so that couplings act in both directions
                linear.matrix.data = linear.matrix.data.flip(1)
            layers += [linear, Spline(copies, n), *([Coupling(copies, n)] if n > 1 else [])]
        self.layers = nn.ModuleList(layers)

    @torch.no_grad()
    def adapt(self, x: Tensor, strength: Tensor) -> None:
        """Fit the first two layers to (n, rows) data. See :meth:`QuantileSpline.adapt` for ``strength``."""
        spline, whitening = cast(tuple[QuantileSpline, Whitening], self.layers[:2])
        x = x.expand(self.copies, -1, -1)
        spline.adapt(x, strength)
        whitening.adapt(spline(x, torch.arange(self.copies, device=x.device))[0])

    def forward(self, x: Tensor, copy: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As a layer's, but (n, rows) values are shared by the copies, and no ``copy`` means all of them."""
        if copy is None:
            copy = torch.arange(self.copies, device=x.device)
        x = x.expand(len(copy), -1, -1)
        parts = [self._apply_layers(part, copy) for part in x.split(max(ROWS_AT_ONCE // len(copy), 1024), -1)]
        return torch.cat([y for y, _ in parts], -1), torch.cat([log_det for _, log_det in parts], -1)

    def batches(self, rows: int) -> tuple[Tensor, ...]:
        """The copies, so few at a time that their output on this many rows stays small."""
        copies = torch.arange(self.copies, device=next(self.parameters()).device)
        return copies.split(max(1, VALUES_AT_ONCE // (rows * self.n)))

    def _apply_layers(self, x: Tensor, copy: Tensor) -> tuple[Tensor, Tensor]:
        total = x.new_zeros(())
        for layer in self.layers:
            x, log_det = layer(x, copy)
            total = total + log_det
        return x, total

    def inverse(self, y: Tensor, copy: Tensor) -> Tensor:
        for layer in reversed(self.layers):
            y = cast(Layer, layer).inverse(y, copy)
        return y

    def penalty(self) -> Tensor:
        return cast(Tensor, sum(cast(Layer, layer).penalty() for layer in self.layers))

    def select(self, copy: Tensor) -> Self:
        """A new batch made of the given copies, which may repeat."""
        state = {name: value[copy] for name, value in self.state_dict().items()}
        selected = type(self)(len(copy), self.n).to(next(iter(state.values())))
        selected.load_state_dict(state)
        return selected
