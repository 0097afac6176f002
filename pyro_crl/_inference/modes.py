"""From the starts to weighed modes. Each takes the same steps: SVI, between Laplace approximations."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import torch
from torch import Tensor

from .._model.sites import Sites
from .._model.terms import Terms
from .agreement import correlations, most_central
from .initialise.matching import match
from .initialise.start import Start
from .laplace.approximation import Approximation
from .laplace.at_mode import approximate
from .laplace.noisy import amplitudes_of
from .laplace.targets import WithTargets, propose
from .laplace.terms import worth_training
from .mode import Mode
from .stacking import CHANCE, contenders, stacking_weights
from .svi import run_svi
from .training import announced

TERM_ROUNDS = 2  # of the search for the peak, while further terms turn out to be probable; a budget
# Of an environment; a budget. Ten times as many resolve errors of the flow that the residual layer can't hold, and
# those pass for curved edges. The flows and the mixing that is kept take all rows.
EVIDENCE_ROWS = 20_000


@dataclass(frozen=True)
class Examined:
    """A mode with its Laplace approximation, and the (E, T) log-probabilities that this proposes for the targets."""

    mode: Mode
    found: Approximation
    proposal: Tensor

    @classmethod
    def of(cls, mode: Mode, start: Start, possible: Terms, rounds: int = 1) -> Self:
        noise, codes = start.coding.noise, start.coding.codes
        codes = codes if noise else codes.thinned(EVIDENCE_ROWS)
        amplitudes = None if noise is None else amplitudes_of(mode, noise.estimates, codes)
        with announced("Laplace approximation", start.stages.svi):
            found = approximate(mode, possible, codes, amplitudes, rounds)
            return cls(mode, found, propose(found))

    def rival(self, possible: Terms) -> Mode | None:
        """A start from the same flow with the targets that are proposed first, if those have more evidence."""
        mode, choice = self.mode, self.proposal.argmax(1)
        if choice.equal(mode.layout.choice):
            return None
        if WithTargets.of(self.found, self.proposal, 1).found.evidence.argmax() < len(self.found.hypotheses):
            return None
        codes, offsets = self.found.laplace.saturated.codes, mode.values["offsets"][:, 0]
        return match(mode.flow, codes, offsets, mode.layout.choosing(choice)[0], possible)

    def revised(self, possible: Terms) -> Mode:
        """With the terms, the offsets and the escapes that are called for."""
        mode, best = (
            self.mode.with_terms(worth_training(self.found, possible.within(self.mode.layout.allowed))),
            self.found.best,
        )
        values: Sites = {
            name: best.values[name] for name in ("offset_scale", "escapes") if name in best.values
        }
        values["offsets"] = mode.values["offsets"] * (values["offset_scale"] > 0)
        return replace(mode, values=mode.values | values)

    def is_settled(self, possible: Terms) -> bool:
        """Whether more SVI would have the same offsets and escapes, and no terms to fit."""
        old, new = self.mode, self.revised(possible)
        same = (
            new.values.keys() == old.values.keys()
            and new.values["offset_scale"] <= old.values["offset_scale"]
        )
        return bool(same) and not (len(new.terms) or len(old.terms))

    @property
    def has_offsets(self) -> bool:
        return bool(self.found.best.values["offset_scale"])

    def reaches(self, evidence: float) -> bool:
        """Whether it has no offsets, or this log-evidence with them."""
        return not self.has_offsets or self.found.log_evidence >= evidence


def fit_modes(start: Start, possible: Terms) -> tuple[list[Examined], Tensor]:
    """The modes and their weights. The first stands for them all, and the others have their latents in its order."""
    waiting, done = _first_looks(start, possible), list[tuple[Examined, Tensor]]()
    tried = [mode.layout.targets for mode in start.modes]
    for number in range(1, start.effort.rounds + 1):
        rivals = (each.rival(possible) for each in waiting + [each for each, _ in done])
        if rival := next(
            (mode for mode in rivals if mode and not any(map(mode.layout.targets.equal, tried))), None
        ):
            waiting.append(Examined.of(rival, start, possible))
            tried.append(rival.layout.targets)
        trained, waiting = _trained(waiting, start, possible, number), []
        kept = contenders(torch.stack([each[1] for each in trained + done])).tolist()
        done = list(compress(done, kept[len(trained) :]))
        for mode, held_out in compress(trained, kept):
            own = Examined.of(mode, start, possible, TERM_ROUNDS)
            if number == start.effort.rounds or own.is_settled(possible):
                done.append((own, held_out))
            else:
                waiting.append(own)
        least = _least_evidence([each for each, _ in done] + waiting, start)
        done, waiting = (
            [each for each in done if each[0].reaches(least)],
            [each for each in waiting if each.reaches(least)],
        )
    weights = stacking_weights(torch.stack([each[1] for each in done]))
    order = _by_support([each[0] for each in done], weights)
    first, *others = (done[k][0] for k in order.tolist())
    modes = [first, *(_aligned(each, first, start, possible) for each in others)]
    alike = [k for k, each in enumerate(modes) if each.mode.layout.choice.equal(first.mode.layout.choice)]
    central = alike[most_central(correlations([modes[k].found.laplace for k in alike], start.coding.codes))]
    return modes[central:] + modes[:central], weights[order].roll(-central)


def _least_evidence(modes: list[Examined], start: Start) -> float:
    """That of the best mode without offsets, less a flow's luck. Held-out rows can't refute needless offsets."""
    best = max((each.found.log_evidence for each in modes if not each.has_offsets), default=-torch.inf)
    return best - CHANCE * int(start.coding.codes.sizes.clamp(max=EVIDENCE_ROWS).sum())


def _by_support(modes: list[Examined], weights: Tensor) -> Tensor:
    """An order of the modes: by the weight that all of them together give their targets, and then by their own."""
    targets = torch.stack([each.mode.layout.targets for each in modes]).flatten(1)
    own = [each.proposal.gather(1, each.mode.layout.choice[:, None]).sum().exp() for each in modes]
    support = (targets[:, None] == targets).all(2).to(weights) @ (weights * torch.stack(own))
    order = weights.argsort(descending=True, stable=True)
    return order[support[order].argsort(descending=True, stable=True)]


def _first_looks(start: Start, possible: Terms) -> list[Examined]:
    """These only choose the sites that SVI fits, so starts that are alike share the first one's."""
    looks: dict[tuple[int, int, bool], Examined] = {}
    for mode in start.modes:
        if _kind(mode) not in looks:
            looks[_kind(mode)] = Examined.of(mode, start, possible)
    return [replace(looks[_kind(mode)], mode=mode) for mode in start.modes]


def _kind(mode: Mode) -> tuple[int, int, bool]:
    return id(mode.layout), len(mode.terms), bool(mode.values["offsets"].any())


def _trained(
    examined: list[Examined], start: Start, possible: Terms, number: int
) -> list[tuple[Mode, Tensor]]:
    """Modes with the same targets and sites share a batch. Each comes with the log-densities of the held-out rows."""
    batches, found = defaultdict(list), list[tuple[Mode, Tensor]]()
    for each in examined:
        mode, targets = each.revised(possible), each.proposal
        # A mode whose own targets are not the likeliest has a rival for those, and must not turn into it.
        targets = targets if targets.argmax(1).equal(mode.layout.choice) else mode.layout.certain
        batches[_naming(mode), str(mode.layout.choice.tolist()), "escapes" in mode.values].append(
            (mode, targets)
        )
    for modes, logits in (zip(*batch, strict=True) for batch in batches.values()):
        stage = start.stages.curved if any(len(mode.terms) for mode in modes) else start.stages.svi
        found += run_svi(
            list(modes),
            torch.stack(logits),
            possible,
            start.coding.codes,
            stage.named(f"SVI, round {number}"),
        )
    return found


def _aligned(examined: Examined, first: Examined, start: Start, possible: Terms) -> Examined:
    if _naming(examined.mode) == _naming(first.mode) and torch.equal(
        examined.mode.layout.choice, first.mode.layout.choice
    ):
        return examined
    return Examined.of(examined.mode.aligned(first.mode.layout), start, possible, TERM_ROUNDS)


def _naming(mode: Mode) -> tuple[int, ...]:
    return mode.layout.labels
