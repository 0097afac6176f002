"""A Gibbs sampler over each experiment's latent and strength.

Experiments join latents as in a Chinese restaurant process, and the share of those without one has a uniform prior.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._environments.knowledge import Knowledge
from ..graphs.gibbs import pick
from .line_evidence import MULTIPLES, SCALES, State, log_evidence
from .shifts import Shifts

NONE = -1
STRENGTH_SCALE = 0.4  # of the Laplace prior on the logarithm of a strength
SIGNS = (4.0, 0.5)  # the prior counts of a line's more common sign, and of the other
STRENGTHS = torch.arange(-3.6, 2.01, 0.04)  # the logarithms that it is summed over


@dataclass(frozen=True)
class Draw:
    """Each experiment's line and strength, and the (E, 1 + lines) probabilities that its line was drawn with."""

    lines: Tensor
    strengths: Tensor
    probs: Tensor


class Chain:
    """``lines`` has each experiment's, or ``NONE``. Experiments that are known to share a target move together."""

    def __init__(self, shifts: Shifts, knowledge: Knowledge) -> None:
        dimensions, rows = torch.tensor(shifts.space.dimensions).double(), shifts.rows.double()
        scales = (torch.full_like(dimensions, min(prior)) for prior in SCALES.values())
        self.state = State(list(shifts.groups), dimensions, rows, torch.ones_like(rows), *scales)
        self.count = self.named = len(knowledge.names)
        self.lines, self.strengths = torch.full((len(shifts.rows),), NONE), torch.ones_like(self.state.rows)
        self.known = {e: NONE if line is None else line for e, line in knowledge.targets.items()}
        self.lines[list(self.known)] = torch.tensor(list(self.known.values()))
        self.sets: dict[int, list[int]] = {}
        for e in (self.state.squares[0] * shifts.rows).argsort(descending=True).tolist():
            self.sets.setdefault(e if e in self.known else knowledge.groups[e], []).append(e)
        self.grid = torch.cat([STRENGTHS.exp(), -STRENGTHS.exp()]).double()
        self.log_prior = (-STRENGTHS.abs() / STRENGTH_SCALE).log_softmax(0)

    def members(self, spare: int = 0) -> Tensor:
        """(lines, E): the strengths, with 0 for the experiments on other lines."""
        return self.strengths * (self.lines == torch.arange(self.count + spare)[:, None])

    def sweep(self, log_odds: float, most: int) -> Draw:
        """``log_odds`` are those of a new line, while there are fewer than ``most``."""
        moves, probs = _Moves(self, min(max(most - self.count, 0), self.count + 8)), []
        for members in self.sets.values():
            for e in members:
                moves.place(e, NONE, 1.0, 0)
            sizes = (self.lines + 1).bincount(minlength=1 + moves.count).double()
            sizes[0] += 1 - len(members) - list(self.known.values()).count(NONE)
            sizes[1 : 1 + self.named] = sizes[1 : 1 + self.named].clamp(min=1)
            logits = sizes.log()
            if len(empty := (sizes == 0).nonzero()):
                logits[empty[0]] = log_odds
            if len(members) > 1:
                logits[0] = -torch.inf
            if members[0] in self.known:
                logits = (torch.arange(NONE, moves.count) == self.known[members[0]]).double().log()
            scores = [moves.scores(e) for e in members]
            logits = logits + sum(each.logsumexp((1, 2)) for each in scores)
            line = int(pick(logits)) - 1
            for place, e in enumerate(members):
                each = (moves.scores(e) if place else scores[0])[1 + line]
                multiple, strength = divmod(int(pick(each.flatten())), len(self.grid))
                moves.place(
                    e, line, float(self.grid[strength]) if (self.lines == line).any() else 1.0, multiple
                )
            probs += [(e, logits.softmax(0)) for e in members]
        ordered = torch.stack([p for _, p in sorted(probs, key=lambda pair: pair[0])]).float()
        self.count, draw = moves.count, Draw(self.lines.clone(), self.strengths.clone(), ordered)
        self._renumber([k for k in range(self.count) if k < self.named or (self.lines == k).any()])
        self.state = self.state.but(multiples=moves.multiples).redrawn(self.members())
        return draw

    def _renumber(self, kept: list[int]) -> None:
        """Keep these lines, each with strengths whose geometric mean is 1 in size."""
        lines = torch.full_like(self.lines, NONE)
        for new, old in enumerate(kept):
            lines[self.lines == old] = new
            self.strengths[lines == new] /= self.strengths[lines == new].abs().log().mean().exp()
        self.lines, self.count = lines, len(kept)

    def keep(self, most: int) -> None:
        """The named lines, and those with the most evidence."""
        evidence = self.state.evidence(self.members()).logsumexp(0)
        evidence[: self.named] = torch.inf
        self._renumber(evidence.argsort(descending=True)[:most].sort().values.tolist())


class _Moves:
    """The lines' totals during a sweep, with room for some ``spare`` ones."""

    def __init__(self, chain: Chain, spare: int) -> None:
        self.chain, self.state, self.count = chain, chain.state, chain.count + spare
        self.totals, self.weights = self.state.totals(chain.members(spare))
        self.multiples, self.precisions = self.state.multiples.clone(), 1 / self.state.variances[1]
        options = [self.state.but(multiples=torch.full_like(self.multiples, value)) for value in MULTIPLES]
        self.log_likelihoods = torch.stack([option.log_likelihoods for option in options], -1)
        self.log_likelihoods += torch.tensor(list(MULTIPLES.values())).log()
        self.options = torch.stack([1 / option.variances[1] for option in options], -1)

    def place(self, e: int, line: int, strength: float, multiple: int) -> None:
        self._add(e, -1)
        self.chain.lines[e], self.chain.strengths[e] = line, strength
        self.multiples[e], self.precisions[:, e] = list(MULTIPLES)[multiple], self.options[:, e, multiple]
        self._add(e, 1)

    def _add(self, e: int, sign: int) -> None:
        if (line := int(self.chain.lines[e])) != NONE:
            weights = sign * self.chain.strengths[e] * self.precisions[:, e]
            self.weights[:, line] += self.chain.strengths[e] * weights
            for totals, y, weight in zip(self.totals, self.state.shifts, weights, strict=True):
                totals[line] += weight * y[e]

    def scores(self, e: int) -> Tensor:
        """The (1 + lines, multiples, strengths) log joint density of an experiment that is now on no line."""
        chain, state = self.chain, self.state
        on = chain.lines == torch.arange(self.count)[:, None]
        signs = torch.stack([(on & (chain.strengths * sign > 0)).sum(1) for sign in (1, -1)], 1)
        signs = signs + torch.where(signs == signs.amax(1, keepdim=True), *SIGNS)
        prior = ((signs / signs.sum(1, keepdim=True)).log()[..., None] + chain.log_prior).flatten(1)[:, None]

        squares = torch.stack([totals.square().sum(1) for totals in self.totals])
        overlaps = torch.stack([t @ y[e].double() for t, y in zip(self.totals, state.shifts, strict=True)])
        squares, overlaps, weights = (
            (x * on.any(1))[..., None, None] for x in (squares, overlaps, self.weights)
        )
        weight = chain.grid * self.options[:, e, None, :, None]
        joined = squares + weight * (2 * overlaps + weight * state.squares[:, e, None, None, None])
        after = log_evidence(
            joined, weights + weight * chain.grid, state.dimensions, state.shortest
        ).logsumexp(0)
        before = (
            log_evidence(squares, weights, state.dimensions, state.shortest).logsumexp(0)
            * on.any(1)[:, None, None]
        )
        usual, changed = self.log_likelihoods[:, e, :, None]
        usual = (usual - math.log(len(chain.grid))).expand(1, -1, len(chain.grid))
        return torch.cat([usual, changed + prior + after - before])
