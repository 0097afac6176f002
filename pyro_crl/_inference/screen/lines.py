"""The posterior over a screen's targets, and over the number of its latents, from the experiments' mean shifts."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ..._environments.knowledge import Knowledge
from ..._model.priors import subsets
from .gibbs import NONE, Chain, Draw
from .line_evidence import DEPARTURES
from .shifts import Shifts

# The prior's, of an experiment's having a latent of its own, to its joining another's.
NEW_LATENT_LOG_ODDS = -6.0
CHAINS, SEARCH_SWEEPS, SETTLING_SWEEPS, AVERAGED_SWEEPS = 3, 10, 8, 17  # a budget
SWEEPS = CHAINS * (SEARCH_SWEEPS + SETTLING_SWEEPS + AVERAGED_SWEEPS)


@dataclass(frozen=True)
class Lines:
    """Named latents come first.

    Attributes:
        probs: (E, T): of no target, of each latent, and of each pair if an experiment may have two.
        means: (E, n), how far each experiment shifts along each direction, given its most probable targets.
        directions: (n, d), in the signal's units. That of a latent without an experiment is 0.
    """

    probs: Tensor
    means: Tensor
    directions: Tensor

    def widened(self, n: int, max_targets: int) -> "Lines":
        """With n latents, of which the new ones have no experiment."""
        former = torch.as_tensor(~subsets(n, max_targets)[:, len(self.directions) :].any(1))
        probs = self.probs.new_zeros(len(self.probs), len(former)).masked_scatter(former, self.probs)
        new = n - len(self.directions)
        return Lines(probs, pad(self.means, (0, new)), pad(self.directions, (0, 0, 0, new)))


def find_lines(shifts: Shifts, knowledge: Knowledge, room: int, advance: Callable[[], object]) -> Lines:
    """``advance`` is called after each sweep."""
    given, paired, named = knowledge.n_latents, knowledge.max_targets > 1, len(knowledge.names)
    most, log_odds, draws = (given or room) * (1 + paired), 0 if given else NEW_LATENT_LOG_ODDS, []
    for chain in (Chain(shifts, knowledge) for _ in range(CHAINS)):
        # New lines are cheap at first, so that experiments which are too weak alone can find each other.
        for rising in torch.linspace(0, log_odds, SEARCH_SWEEPS).tolist():
            chain.sweep(rising, 2 * room)
            advance()
        chain.keep(most)
        for number in range(SETTLING_SWEEPS + AVERAGED_SWEEPS):
            draws += [chain.sweep(log_odds, most)][: number >= SETTLING_SWEEPS]
            advance()
    clearest = (chain.state.lengths * chain.state.rows + chain.state.squares[0]).argsort(descending=True)
    probs, means = _relabelled(draws, clearest.tolist(), named, most)
    directions = chain.state.directions(means.T)

    pairs = _pairs(torch.cat(directions, 1), means, named) if paired else {}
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
        pad(shifts.space.signal(*directions)[kept], (0, 0, 0, spare)),
    )


def _relabelled(draws: list[Draw], order: list[int], named: int, most: int) -> tuple[Tensor, Tensor]:
    """The (E, n) probabilities of the latents, over all numbers of lines; and the strengths on the most probable.

    Lines have no lasting labels. So a latent is the line of one experiment: the first in ``order`` that more likely
    than not is on none of the latents before it. A line that two of them share in some draw counts for the earlier.
    """
    lines, strengths = (
        torch.stack(each) for each in zip(*((d.lines, d.strengths) for d in draws), strict=True)
    )
    width = max(draw.probs.shape[1] for draw in draws)
    chances = torch.stack([pad(draw.probs, (0, width - draw.probs.shape[1])) for draw in draws])
    free, probs, means, each = lines != NONE, list[Tensor](), [], torch.arange(len(draws))
    for k, e in enumerate([*[None] * named, *order]):
        if len(probs) == most or (e is not None and free[:, e].float().mean() <= 0.5):
            continue
        line = torch.full_like(each, k) if e is None else lines[:, e].where(free[:, e], NONE)
        on = (lines == line[:, None]) & free
        probs.append((chances[each, :, 1 + line] * (line != NONE)[:, None]).mean(0))
        if e is not None:
            probs[-1][e] = on[:, e].float().mean()
        relative = strengths / (strengths[:, on.sum(0).argmax() if e is None else e, None])
        means.append(relative.where(on, torch.nan).nanquantile(0.5, 0).nan_to_num())
        free &= ~on
    if not probs:
        return chances[0, :, :0], strengths[0, :, None][:, :0]
    found = torch.stack(probs, 1)
    found = found / found.sum(1, keepdim=True).clamp(min=1)
    best = torch.cat([1 - found.sum(1, keepdim=True), found], 1).argmax(1)
    return found, torch.stack(means, 1) * one_hot(best, 1 + len(probs))[:, 1:]


def _pairs(directions: Tensor, means: Tensor, named: int) -> dict[int, tuple[int, int, Tensor]]:
    """The lines that lie in the plane of two others, with those and their weights.

    Of three in a plane, the latents' own are those with the most experiments, or else those nearest to a right angle.
    """
    lengths, found = directions.norm(dim=1), []
    units = directions / lengths[:, None].clamp(min=1e-12)
    for i, j in combinations(range(len(units)), 2):
        weights = units @ torch.linalg.pinv(units[[i, j]])
        within = (units - weights @ units[[i, j]]).norm(dim=1) < 1.5 * max(DEPARTURES)
        for k in (within & (weights.abs().amin(1) > max(DEPARTURES))).nonzero()[:, 0].tolist():
            rank = int(means[:, k].count_nonzero()), abs(float(units[i] @ units[j]))
            found.append((rank, k, i, j, weights[k] * lengths[k] / lengths[[i, j]]))
    pairs: dict[int, tuple[int, int, Tensor]] = {}
    for _, k, i, j, weights in sorted(found, key=lambda each: each[0]):
        if k >= named and not {i, j, k} & set(pairs) and all(k not in pair[:2] for pair in pairs.values()):
            pairs[k] = i, j, weights
    return pairs
