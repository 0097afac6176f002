"""The log-likelihood of the saturated model, and its expansion to second order.

The weights, the drift and the codes' error act on an environment's rows only through a few affine maps. So the rows'
scores are taken in those maps, and the chain rule is applied once, to their sums.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.flow import Flow, through
from ..._model.terms import Terms
from ..rows import Rows
from .batch import Batch, Unmixed
from .gaussian import Expansion, add_gram, mirrored
from .parameters import Parameters

VALUES_AT_ONCE = 1 << 21  # bounds the memory of the rows' scores
INFORMATION_ROWS = 24_000  # a budget: enough for ten times the most parameters. The gradient takes all rows
LEAST_ROWS = 500  # of an environment in a sample, if it has as many; enough for a variance to within about 6%
# A tolerance, added to the diagonal of a sum in single precision to keep it positive definite.
ROUNDING = 1e-4


@dataclass(frozen=True)
class Saturated:
    """The rows' codes, and all that is held fixed: one flow, the cosines' frequencies, (E, n) targets, and terms.

    ``first`` is the (n, n) linear part of the residual layer at the estimate that the cosines were added to.
    """

    codes: Rows
    flow: Flow
    frequencies: Tensor
    targets: Tensor
    first: Tensor
    terms: Terms
    _unmixed: dict[int, Unmixed] = field(default_factory=dict)  # it changes only with the offsets

    @property
    def uneven(self) -> bool:
        """Whether the codes differ in their errors."""
        return self.codes.errors is not None

    def of_rows(self, codes: Rows) -> "Saturated":
        return replace(self, codes=codes, _unmixed={})

    def weights(self, at: Parameters) -> Tensor:
        """Θ. The cosines move the first estimate's latents, and the linear part acts on the result.

        Their prior thus favours no linear part, and with it no weight, over another.
        """
        linear, shift, cosines = at.residual.tensor_split([len(self.first), len(self.first) + 1], 1)
        return torch.cat([linear, shift, linear @ self.first.inverse() @ cosines], 1)

    def _in_residual(self, at: Parameters, scores: Tensor) -> None:
        """Turn (rows, n (n + 1 + K)) scores in Θ into those in ``at.residual``."""
        n, back = len(self.first), self.first.inverse()
        scores = scores.view(len(scores), n, -1)
        scores[..., :n] += scores[..., n + 1 :] @ (back @ at.residual[:, n + 1 :]).T.to(scores)
        scores[..., n + 1 :] = (at.residual[:, :n] @ back).T.to(scores) @ scores[..., n + 1 :]

    @torch.no_grad()
    def log_likelihood(self, at: Parameters) -> float:
        return float(sum(batch.log_likelihood for _, batch in self.batches(at)))

    @torch.no_grad()
    def expand(self, at: Parameters, in_offsets: bool = True, rough: bool = False) -> Expansion:
        """To second order. The information is the sum of the rows' outer products of scores.

        Those in the offsets take a pass back through the flow, and can be left at 0. A ``rough``
        information, from fewer rows and in single precision, is enough to take a step.
        """
        (shared, own), n, maps = at.flat(), len(at.weights), at.noise_maps(self.targets, self.uneven)
        local = (
            maps[0].numel() + n + at.escapes.shape[1]
        )  # the scores in an environment's own values come first
        index = at.like(torch.arange(len(shared), device=own.device), own)
        # Then come those in the shared parameters that act on the rows directly.
        direct = torch.cat([x.flatten() for x in (index.residual, index.tails, index.outliers, index.curves)])
        value, gradient = own.new_zeros(()), torch.zeros_like(shared)
        among, each = own.new_zeros(len(shared), len(shared)), []
        among_direct = own.new_zeros(len(direct), len(direct), dtype=torch.float32 if rough else own.dtype)
        budget = INFORMATION_ROWS // (1 + rough)
        for e, size in enumerate(self.codes.sizes.tolist()):
            total, sample = own.new_zeros(local + len(direct)), []
            stride = math.ceil(size * len(own) / budget)
            for batch in self._batches(at, e, maps[e]):
                summed, some = batch.scores(stride, self.flow if in_offsets else None)
                value, total = value + batch.log_likelihood, total + summed
                sample.append(some)
            rows = torch.cat(sample)
            for scores in (rows, total[None]):
                self._in_residual(at, scores[:, local : local + at.residual.numel()])
            rows, weight = rows.to(among_direct), size / len(rows)
            add_gram(among_direct, rows[:, local:], weight)
            information = weight * (rows[:, :local].T @ rows).double()
            information.diagonal().mul_(1 + ROUNDING * rough)

            places, by_shared, by_own = _chain(at, e, self.targets, self.uneven)
            with_shared = own.new_zeros(local, len(shared)).index_copy(1, direct, information[:, local:])
            among[places] += by_shared.T @ with_shared
            with_shared[:, places] += information[:, :local] @ by_shared
            among[:, places] += with_shared.T @ by_shared
            gradient[direct] += total[local:]
            gradient[places] += total[:local] @ by_shared
            each.append(
                (
                    total[:local] @ by_own,
                    by_own.T @ with_shared,
                    by_own.T @ information[:, :local] @ by_own,
                )
            )
        among_direct.diagonal().mul_(1 + ROUNDING * rough)
        among[direct[:, None], direct] += mirrored(among_direct)
        # Tails and outliers act through an exponential, whose curvature the outer products miss where it is near 0.
        exponents = slice(at.residual.numel(), at.residual.numel() + n + 1)
        among.diagonal()[exponents] += 3 * gradient[exponents].abs()
        in_own, between, among_own = (torch.stack(parts) for parts in zip(*each, strict=True))
        return Expansion(value, gradient, in_own, among, between, among_own)

    @torch.no_grad()
    def scatter(self, at: Parameters) -> Tensor:
        """(E, n + 1, n + 1): the sum of u uᵀ over the rows that follow their environment's own mechanisms.

        u is the measured latents followed by a 1.
        """
        total = at.drift.new_zeros(len(self.targets), *[len(at.weights) + 1] * 2)
        for e, batch in self.batches(at):
            u = pad(batch.layer.latents.double(), (0, 1), value=1.0)
            total[e] += (u * batch.parts[0, :, None]).T @ u
        return total

    @torch.no_grad()
    def perturbed(self, at: Parameters) -> Tensor:
        """(N,): each row's chance of not having escaped, were it no outlier."""
        return torch.cat([batch.own for _, batch in self.batches(at)])

    @torch.no_grad()
    def outliers(self, at: Parameters) -> Tensor:
        """(N,): whether each row is more likely an outlier than not."""
        return torch.cat([batch.shares < 0.5 for _, batch in self.batches(at)])

    @torch.no_grad()
    def sample(self, at: Parameters, rows: int) -> Iterator[tuple[int, Tensor]]:
        """For each environment, the latents of its share of about this many ordinary rows."""
        share, parts = rows / len(self.codes.values), defaultdict(list)
        for e, batch in self.batches(at):
            parts[e].append(batch.layer.latents[batch.parts[0] >= batch.parts[0].median().clamp(max=0.5)])
        for e, own in parts.items():
            latents = torch.cat(own)
            yield e, latents[:: math.ceil(len(latents) / max(LEAST_ROWS, share * len(latents)))].double()

    @torch.no_grad()
    def score_statistics(self, at: Parameters) -> Tensor:
        """(G,): for each term, the sum of its coefficients' squared score statistics, with all else held fixed."""
        total, squares = torch.zeros_like(at.curves), torch.zeros_like(at.curves)
        for _, batch in self.batches(at, scored=True):
            scores = batch.in_mechanisms()[-1].nan_to_num(0, 0, 0)
            total, squares = total + scores.sum(0), squares + scores.square().sum(0)
        return (total.square() / squares.clamp(min=1e-12)).sum(1)

    def batches(self, at: Parameters, scored: bool = False) -> Iterator[tuple[int, Batch]]:
        """All rows, with their environments."""
        for e, own in enumerate(at.noise_maps(self.targets, self.uneven)):
            yield from ((e, batch) for batch in self._batches(at, e, own, scored))

    def _batches(self, at: Parameters, e: int, maps: Tensor, scored: bool = True) -> Iterator[Batch]:
        if e not in self._unmixed or not torch.equal(self._unmixed[e].offset, at.offsets[e]):
            own = self.codes[self.codes.environment == e]
            moved = own.values - at.offsets[e].to(own.values)
            self._unmixed[e] = Unmixed(at.offsets[e], own.values, own.errors, *through(self.flow, moved))
        n, unmixed = len(at.weights), self._unmixed[e]
        width = at.residual.numel() + 4 * at.curves.numel() if scored else len(self.frequencies) + 4 * n * n
        size = max(64, VALUES_AT_ONCE // width)
        at = replace(at, residual=self.weights(at))
        for start in range(0, len(unmixed.y), size):
            rows = slice(start, start + size)
            yield Batch(at, self.frequencies, self.terms, self.targets[e], maps, at.escapes[e], unmixed, rows)


@torch.enable_grad()
def _chain(at: Parameters, e: int, targets: Tensor, uneven: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The slopes of an environment's maps, offset and escapes: in some of the shared parameters, and in its own."""
    shared, own = at.flat()
    index = at.like(torch.arange(len(shared), device=own.device), own)
    acting = index.residual[:, : at.noise.shape[1]], index.noise, index.weights
    places = torch.cat([each.flatten() for each in acting])

    def local(some: Tensor, own: Tensor) -> Tensor:
        point = at.like(shared.index_put((places,), some), own[None])
        return torch.cat(
            [point.noise_maps(targets[e, None], uneven).flatten(), point.offsets[0], point.escapes[0]]
        )

    by_shared, by_own = torch.autograd.functional.jacobian(local, (shared[places], own[e]), vectorize=True)
    return places, by_shared, by_own
