"""A Gibbs sampler over each experiment's line and strength, in the model of :mod:`.line_model`.

Experiments join lines as in a Chinese restaurant process, and the share of those without one has a uniform prior.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..._environments.knowledge import Knowledge
from .line_fit import NONE, LineFit
from .line_model import NEW_LATENT_LOG_ODDS, log_sum, pick
from .options import Options
from .shifts import Shifts

JOINT_MOVES = 16  # a budget: experiments of a block that a sweep moves together with the others


@dataclass(frozen=True)
class Draw:
    """Each experiment's line and strength, and the (E, lines) probabilities that its line was drawn with."""

    lines: np.ndarray
    strengths: np.ndarray
    probs: np.ndarray


class Chain:
    """With room for the ``most`` lines.

    Attributes:
        sets: the experiments that are known to share a target, the largest shifts first.
        blocks: the sets whose shifts one covariate's effect could stand in for. None can change its line alone.
    """

    def __init__(self, shifts: Shifts, knowledge: Knowledge, most: int, rng: np.random.Generator) -> None:
        controls = [e for e, line in knowledge.targets.items() if line is None]
        self.fit, self.most, self.rng = LineFit(shifts, len(knowledge.names), controls, rng), most, rng
        self.known = {e: NONE if line is None else line for e, line in knowledge.targets.items()}
        sets, blocks = defaultdict(list), defaultdict(list)
        for e in np.argsort(-shifts.sizes).tolist():
            sets[e if e in self.known else knowledge.groups[e]].append(e)
        for members in sets.values():
            if self.known.get(members[0]) != NONE:
                blocks[shifts.ties[members[0]]].append(members)
        self.sets, self.blocks = list(sets.values()), [block for block in blocks.values() if len(block) > 1]
        for block in self.blocks:
            self.fit = self._proposed(block)[0]

    def sweep(self) -> Draw:
        for block in self.blocks:
            for _ in range(-(-JOINT_MOVES // len(block))):
                other, log_ratio = self._proposed([block[k] for k in self.rng.permutation(len(block))])
                self.fit = other if log_ratio > -self.rng.exponential() else self.fit
        fit, probs = self.fit, list[np.ndarray]()
        for members in self.sets:
            for e in members:
                fit.remove(e)
            probs.append(self._insert(fit, members)[0])
        table = np.zeros((len(fit.lines), len(fit.sizes) + 1))
        for members, chances in zip(self.sets, probs, strict=True):
            table[members, : len(chances)] = chances
        draw = Draw(fit.lines.copy(), fit.strengths.copy(), table)
        fit.keep([k for k, size in enumerate(fit.sizes) if size or k < fit.named])
        fit.redraw()
        return draw

    def narrow(self, most: int) -> None:
        """To the named lines and the clearest others."""
        self.most, named = most, self.fit.named
        self.fit.keep([*range(named), *sorted(named + np.argsort(-self.fit.clarity[named:])[: most - named])])

    def _proposed(self, block: list[list[int]]) -> tuple[LineFit, float]:
        """A fit in which these sets are drawn anew one after the other, and its log-ratio for Metropolis's rule."""
        old, log_ratio = self.fit.copied(), 0.0
        for members in block:
            for e in members:
                old.remove(e)
        new = old.copied()
        for members in block:
            log_ratio += self._insert(new, members)[1] - float(log_sum(self._logits(old, members)[0]))
            for e in members:
                old.restore(e, self.fit.lines[e])
        return new, log_ratio

    def _insert(self, fit: LineFit, members: list[int]) -> tuple[np.ndarray, float]:
        """Draw the line of an absent set. Returns each line's probability, and the set's predictive log-density."""
        logits, first = self._logits(fit, members)
        line, total = pick(logits, self.rng) - 1, float(log_sum(logits))
        chances = np.exp(logits - total)[1:]
        chances[-1] = line == len(chances) - 1  # the place of a line that is not opened may go to another
        for place, e in enumerate(members):
            fit.place(e, line, fit.options(e) if place else first)
        return chances, total

    def _logits(self, fit: LineFit, members: list[int]) -> tuple[np.ndarray, Options]:
        """Of no line, of each line and of a new one, for an absent set. Also its first member's options."""
        options, sizes = [fit.options(e) for e in members], fit.sizes
        if members[0] in self.known:
            counts = 1.0 * (np.arange(NONE, len(sizes) + 1) == self.known[members[0]])
        else:
            idle = 1 + (fit.lines == NONE).sum() - list(self.known.values()).count(NONE)
            taken = np.maximum(sizes, np.arange(len(sizes)) < fit.named)
            new = np.exp(NEW_LATENT_LOG_ODDS) * (np.count_nonzero(taken) < self.most)
            counts = np.r_[idle * (len(members) == 1), taken, new]
        logits = np.log(counts, where=counts > 0, out=np.full(len(counts), -np.inf))
        for each in options:
            logits += np.r_[each.none, np.where(sizes > 0, log_sum(each.joined), each.new), each.new]
        return logits, options[0]
