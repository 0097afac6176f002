"""The posterior over a screen's targets, and over the number of its latents, from the experiments' mean shifts."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ..._environments.knowledge import Knowledge
from ..._model.priors import subsets
from .gibbs import Chain, Draw
from .line_fit import NONE
from .line_model import DEPARTURES
from .shifts import Shifts

WIDEST = float(DEPARTURES.values[-1])
SPARE_LINES = 3  # a budget: the sampler has room for so many times the latents that can be reported
REPORTED = 0.25  # a budget: a latent is reported if some experiment is on it with this probability
CHAINS, SEARCH_SWEEPS, SETTLING_SWEEPS, AVERAGED_SWEEPS = 3, 7, 3, 25  # a budget
SWEEPS = CHAINS * (SEARCH_SWEEPS + SETTLING_SWEEPS + AVERAGED_SWEEPS)


@dataclass(frozen=True)
class Lines:
    """Named latents come first.

    Attributes:
        probs: (E, T): of no target, of each latent, and of each pair if an experiment may have two.
        means: (E, n), how far each experiment shifts along each direction, given its :func:`chosen` targets.
        directions: (n, d), in the signal's units. That of a latent without an experiment is 0.
        effects: (c, d), what must be added to the covariates' loadings.
    """

    probs: Tensor
    means: Tensor
    directions: Tensor
    effects: Tensor

    def widened(self, n: int, max_targets: int) -> "Lines":
        """With n latents, of which the new ones have no experiment."""
        former = torch.as_tensor(~subsets(n, max_targets)[:, len(self.directions) :].any(1))
        probs = self.probs.new_zeros(len(self.probs), len(former)).masked_scatter(former, self.probs)
        new = n - len(self.directions)
        return Lines(probs, pad(self.means, (0, new)), pad(self.directions, (0, 0, 0, new)), self.effects)


def find_lines(shifts: Shifts, knowledge: Knowledge, room: int, advance: Callable[[], object]) -> Lines:
    """``advance`` is called after each sweep."""
    given, paired, named = knowledge.n_latents, knowledge.max_targets > 1, len(knowledge.names)
    reported, draws = (given or room) * (1 + paired), list[Draw]()
    rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
    # Unless the user fixes their number, no two experiments share a line for want of room for another.
    for chain in (Chain(shifts, knowledge, SPARE_LINES * room, rng) for _ in range(CHAINS)):
        for number in range(SEARCH_SWEEPS + SETTLING_SWEEPS + AVERAGED_SWEEPS):
            if given and number == SEARCH_SWEEPS:
                chain.narrow(reported)
            draws += [chain.sweep()][: number >= SEARCH_SWEEPS + SETTLING_SWEEPS]
            advance()
    probs, means = _relabelled(draws, np.argsort(-shifts.sizes).tolist(), named)
    largest = (
        named
        + probs[:, named:].sum(0).argsort(descending=True, stable=True)[: reported - named].sort().values
    )
    probs, means = (x[:, [*range(named), *largest.tolist()]] for x in (probs, means))
    found, c = chain.fit.coefficients(means.numpy()), shifts.design.shape[1]
    directions = [x[c:] for x in found]

    pairs = _pairs(torch.as_tensor(np.hstack(directions)).float(), means, named) if paired else {}
    kept = [k for k in range(means.shape[1]) if k not in pairs][: given or room]
    spare = (given or len(kept)) - len(kept)
    places = {members: place for place, members in enumerate(combinations(range(len(kept) + spare), 2))}
    doubles, means = probs.new_zeros(len(probs), len(places) * paired), means.float()
    for k, (i, j, weights) in pairs.items():
        if i in kept and j in kept:
            doubles[:, places[kept.index(i), kept.index(j)]] += probs[:, k]
            means[:, [i, j]] += means[:, k, None] * weights
    targeted = torch.cat([pad(probs[:, kept], (0, spare)), doubles], 1)
    return Lines(
        torch.cat([(1 - targeted.sum(1, keepdim=True)).clamp(min=0), targeted], 1),
        pad(means[:, kept], (0, spare)),
        pad(shifts.signal(directions)[kept], (0, 0, 0, spare)),
        shifts.signal([x[:c] + group.effects for x, group in zip(found, shifts.groups, strict=True)]),
    )


def _relabelled(draws: list[Draw], order: list[int], named: int) -> tuple[Tensor, Tensor]:
    """The (E, n) probabilities of the latents, over all numbers of lines; and the strengths on the most probable.

    Lines have no lasting labels. So a latent is the line of one experiment, in the draws where that is none of the
    latents before it. Experiments are tried in ``order``. A line that two of them share counts for the earlier.
    """
    lines, strengths = (
        torch.as_tensor(np.stack(each)) for each in zip(*((d.lines, d.strengths) for d in draws), strict=True)
    )
    width = max(draw.probs.shape[1] for draw in draws)
    chances = torch.stack(
        [pad(torch.as_tensor(draw.probs).float(), (0, width - draw.probs.shape[1])) for draw in draws]
    )
    free, probs, means, each = lines != NONE, list[Tensor](), [], torch.arange(len(draws))
    for k, e in enumerate([*[None] * named, *order]):
        line = torch.full_like(each, k) if e is None else lines[:, e].where(free[:, e], NONE)
        on = (lines == line[:, None]) & free
        if e is not None and on[:, e].float().mean() < REPORTED:
            continue
        probs.append((chances[each, :, line] * (line != NONE)[:, None]).mean(0))
        if e is not None:
            probs[-1][e] = on[:, e].float().mean()
        relative = strengths / (strengths[:, on.sum(0).argmax() if e is None else e, None])
        means.append(relative.where(on, torch.nan).nanquantile(0.5, 0).nan_to_num())
        free &= ~on
    if not probs:
        return chances[0, :, :0], strengths[0, :, None][:, :0]
    found = torch.stack(probs, 1)
    found = found / found.sum(1, keepdim=True).clamp(min=1)
    best = chosen(torch.cat([1 - found.sum(1, keepdim=True), found], 1))
    return found, torch.stack(means, 1) * one_hot(best, 1 + len(probs))[:, 1:]


def chosen(probs: Tensor) -> Tensor:
    """The (E,) targets that the rows are fitted under, from the (E, T) probabilities of none and of the others.

    They are the most probable ones. But a doubtful latent, which would have no experiment, gets its likeliest.
    """
    best = probs.argmax(1)
    for k, own in enumerate(probs.T):
        if own.max() >= REPORTED and not (best == k).any():
            best = best.masked_fill((own > own.max() / 2) & (best == 0), k)
    return best


def _pairs(directions: Tensor, means: Tensor, named: int) -> dict[int, tuple[int, int, Tensor]]:
    """The lines that lie in the plane of two others, with those and their weights.

    Of three in a plane, the latents' own are those with the most experiments, or else those nearest to a right angle.
    """
    lengths, found = directions.norm(dim=1), []
    units = directions / lengths[:, None].clamp(min=1e-12)
    for i, j in combinations(range(len(units)), 2):
        weights = units @ torch.linalg.pinv(units[[i, j]])
        within = (units - weights @ units[[i, j]]).norm(dim=1) < 1.5 * WIDEST
        for k in (within & (weights.abs().amin(1) > WIDEST)).nonzero()[:, 0].tolist():
            rank = int(means[:, k].count_nonzero()), abs(float(units[i] @ units[j]))
            found.append((rank, k, i, j, weights[k] * lengths[k] / lengths[[i, j]]))
    pairs: dict[int, tuple[int, int, Tensor]] = {}
    for _, k, i, j, weights in sorted(found, key=lambda each: each[0]):
        if k >= named and not {i, j, k} & set(pairs) and all(k not in pair[:2] for pair in pairs.values()):
            pairs[k] = i, j, weights
    return pairs
