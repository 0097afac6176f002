"""The parameters of a flow's maps, and their priors.

A layer holds one kind of map for all copies and all blocks, as (copies, blocks, ...). So the small operations
that turn parameters into maps run once in a step, and at these sizes their number is the cost.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .maps import BINS, BOUND, AffineMap, CouplingMap, EvenSplineMap, Map, SplineMap, parts

STIFFNESS = 10.0  # prior precision of the parameters that bend a map


class Layer(nn.Module):
    def maps(self, copy: Tensor) -> Sequence[Map]:
        """One for each block, of the copies with these indices."""
        raise NotImplementedError

    def penalty(self) -> Tensor | float:
        """Each copy's negative log-prior, up to a constant. It pulls the maps towards linear ones."""
        return 0.0


def _by_block(kind: Callable[..., Map], *constants: Tensor) -> list[Map]:
    return [kind(*block) for block in zip(*(each.unbind(1) for each in constants), strict=True)]


class Affine(Layer):
    """y = A x + b. The first starts as the identity, and the others reverse the coordinates.

    Couplings between them thus act in both directions.
    """

    def __init__(self, copies: int, blocks: int, n: int) -> None:
        super().__init__()
        identity = torch.eye(n, n + 1)
        starts = torch.stack([identity, *[identity.flip(0)] * (blocks - 1)])
        self.matrix = nn.Parameter(starts.repeat(copies, 1, 1, 1))

    def maps(self, copy: Tensor) -> list[Map]:
        whole = AffineMap.of(self.matrix.index_select(0, copy))
        return _by_block(AffineMap, whole.linear, whole.offset, whole.log_det)


class Whitening(Affine):
    """A fixed affine map, set once from data, so that later maps work on a scale of one."""

    def __init__(self, copies: int, n: int) -> None:
        super().__init__(copies, 1, n)
        self.matrix.requires_grad_(False)

    @torch.no_grad()
    def adapt(self, x: Tensor) -> None:
        """Give these rows mean 0 and covariance I."""
        x = x.double()
        mean = x.mean(-1, keepdim=True)
        linear = torch.linalg.cholesky((x - mean) @ (x - mean).mT / x.shape[-1]).inverse()
        self.matrix[:, 0] = torch.cat([linear, -linear @ mean], -1)


class Spline(Layer):
    """Splines with even knots, whose slope is linear between them.

    Its logarithm at the knots is a smoothed version of the parameters, so a normal prior on them is a Gaussian
    process on the log-slope.

    If it is ``pinned``, that process is conditioned on being 0 at the middle knot. Beyond the rows the slope returns to
    1, so it is then the same there as amid them. Otherwise training can flatten each spline amid the rows and let the
    affine maps make up for it, and a row that strays beyond them is magnified again by every block.
    """

    kind: type[SplineMap] = EvenSplineMap
    knots: Tensor
    start: Tensor
    smoother: Tensor
    from_middle: Tensor

    def __init__(
        self, copies: int, blocks: int, n: int, gain: float = 1.0, length: float = 2.0, pinned: bool = False
    ) -> None:
        """``length`` is that of the smoothing, in bins."""
        super().__init__()
        self.bends = nn.Parameter(torch.zeros(copies, blocks, n, BINS + 1))
        self.register_buffer("start", torch.zeros_like(self.bends))
        self.register_buffer("knots", torch.linspace(-BOUND, BOUND, BINS + 1).repeat(copies, blocks, n, 1))
        steps = torch.arange(BINS + 1.0)
        kernel = torch.exp(-((steps[:, None] - steps) ** 2) / (2 * length**2))
        smoother = gain * kernel / kernel.norm(dim=0)
        if pinned:
            middle = smoother[:, BINS // 2] / gain
            smoother = smoother - middle.outer(middle) @ smoother
        self.register_buffer("smoother", smoother, persistent=False)
        # Sums the bins from the middle knot to each. On CUDA, cumsum has no deterministic algorithm.
        before = torch.ones(BINS, BINS + 1).triu(1)
        self.register_buffer("from_middle", before - before[:, BINS // 2, None], persistent=False)

    def maps(self, copy: Tensor) -> list[Map]:
        knots, start, bends = (each.index_select(0, copy) for each in (self.knots, self.start, self.bends))
        widths = knots.diff()
        slopes = (start + bends @ self.smoother).exp()
        left, right = slopes[..., :-1], slopes[..., 1:]
        centred = ((left + right) * (widths / 2)) @ self.from_middle
        return _by_block(self.kind, knots, centred, slopes, (right - left) / widths)

    def penalty(self) -> Tensor:
        return self.bends.square().sum((1, 2, 3)) * (STIFFNESS / 2)


class QuantileSpline(Spline):
    """One spline with its knots at the data's quantiles, for the response curve of each instrument.

    Columns that saturate bunch their rows into a sliver of their range, which even knots can't resolve.
    """

    kind = SplineMap

    def __init__(self, copies: int, n: int) -> None:
        super().__init__(copies, 1, n, gain=0.3)

    @torch.no_grad()
    def adapt(self, x: Tensor, strength: Tensor) -> None:
        """Place the knots. Each copy starts between a line (strength 0) and normal margins (strength 1)."""
        scores = torch.linspace(-3, 3, BINS + 1).to(x)
        quantiles = x.quantile(torch.special.ndtr(scores), dim=-1).movedim(0, -1)
        self.knots[:, 0] = quantiles + 1e-3 * scores  # tied quantiles must not make an empty bin
        widths = pad(self.knots[:, 0].diff(), (1, 1), mode="replicate")
        spacing = (widths[..., 1:] + widths[..., :-1]) / (2 * (scores[1] - scores[0]))
        spacing = spacing @ (self.smoother / self.smoother.sum(0))
        self.start[:, 0] = -strength[:, None, None] * spacing.log()


class Coupling(Layer):
    """Masked networks with one hidden layer. Needs n ≥ 2."""

    reads: Tensor
    writes: Tensor

    def __init__(self, copies: int, blocks: int, n: int) -> None:
        super().__init__()
        width = 8 * n
        last_read = torch.arange(width) % (n - 1)
        reads = pad(torch.arange(n) <= last_read[:, None], (0, 1), value=True)
        writes = pad(last_read < torch.arange(n).repeat(2)[:, None], (0, 1), value=True)
        # The gains make hidden units sharp from the start, most of all those that read few coordinates, and
        # keep the output's steps small.
        self.register_buffer("reads", 6 * reads / (last_read[:, None] + 1) ** 0.75, persistent=False)
        self.register_buffer("writes", 0.6 * writes, persistent=False)
        self.hidden = nn.Parameter(torch.stack([torch.randn(copies, width, n + 1) for _ in range(blocks)], 1))
        self.output = nn.Parameter(torch.zeros(copies, blocks, 2 * n, width + 1))

    def maps(self, copy: Tensor) -> list[Map]:
        hidden = parts(self.hidden.index_select(0, copy) * self.reads)
        output, offset = parts(self.output.index_select(0, copy) * self.writes)
        # This centres the sigmoids on zero, without a pass over the largest tensor of a step.
        return _by_block(CouplingMap, *hidden, output, offset.sub(output.sum(-1, keepdim=True), alpha=0.5))

    def penalty(self) -> Tensor:
        return (STIFFNESS * self.output.square().sum((1, 2, 3)) + self.hidden.square().sum((1, 2, 3))) / 2
