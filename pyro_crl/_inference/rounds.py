"""Steps 2 and 3 in turn: SVI, and the Laplace approximation that says what the next round needs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._model.linear import WEIGHT_SCALES
from .._model.terms import Terms
from .estimate import Estimate, stacked
from .initialise.matching import match
from .initialise.start import Start
from .laplace.approximation import Approximation
from .laplace.noisy import amplitudes_of
from .laplace.restarts import approximate, target_posterior
from .program import pool
from .svi import run_svi
from .training import announced

# Thresholds on the drift's scale, which decide only how much more is tried. Under the first, a flow's error hardly
# widens a weight. Over the second, it is worth starting again.
SLIGHT_DRIFT, LARGE_DRIFT = 0.06, 0.2
TERM_ROUNDS = 2  # of the search for the mode, while further terms turn out to be probable; a budget
# Of an environment; a budget. Ten times as many resolve errors of the flow that the residual layer can't hold, and
# those pass for curved edges. The flows and the mixing that is kept take all rows.
EVIDENCE_ROWS = 20_000
RETARGETS = 2  # a budget: times that an approximation is repeated because it calls for other targets


def refined(start: Start, possible: Terms) -> "State":
    """SVI and the Laplace approximation in turn, until the latter calls for no change."""

    def first_round(start: Start) -> State:
        state = State.of(start.estimate(possible), start)
        state = state.with_restarts(start) if state.finished else state
        return state if state.finished else state.trained(start, 1)

    state = first_round(start)
    if not state.estimate.layout.targets.any(0).all() and (covering := start.covering()):
        # Curved mechanisms can make the experiments on two latents look alike to a warm flow.
        state = max(state, first_round(covering), key=lambda each: each.log_likelihood)
    misfitted = state.misfits
    if start.layout.movable.any() and (misfitted or state.offset_scale > 0):
        # A flow that was trained without offsets has bent to hide most of them, too far for SVI to straighten it.
        state = max(state, first_round(start.with_offsets()), key=lambda each: each.log_likelihood)
    # Offsets can hide a part of any misfit.
    misfitted = state.misfits or (misfitted and not state.hardly_drifts)
    if misfitted and (ordered := (start.covering() or start).in_order(possible)):
        # A flow that has inflated a thin sheet can fit as well as the right one, so likelihoods can't choose here.
        state = State.of(ordered, start, 1)
    for number in range(2, start.effort.rounds + 1):
        if state.settled:
            break
        state = state.trained(start, number)
    return state.with_restarts(start)


@dataclass(frozen=True)
class State:
    """An estimate, the approximations of its first restarts, and their (·, E, T) log-probabilities of the targets."""

    estimate: Estimate
    approximations: list[Approximation]
    targets: Tensor
    retargeted: bool

    @classmethod
    def of(cls, estimate: Estimate, start: Start, svi_rounds: int = 0) -> "State":
        """Of the best restart, with other targets if it calls for them. While SVI may follow, less care will do."""
        noise = start.coding.noise
        codes = start.coding.codes if noise else start.coding.codes.thinned(EVIDENCE_ROWS)
        with announced("Laplace approximation", start.stages.svi):
            rounds = TERM_ROUNDS if svi_rounds == start.effort.rounds else 1

            def at(estimate: Estimate, retargeted: bool) -> "State":
                amplitudes = None if noise is None else amplitudes_of(estimate, noise.estimates, codes)
                found = approximate(estimate, 0, codes, amplitudes, rounds)
                return cls(estimate, [found], target_posterior(found, estimate.layout)[None], retargeted)

            state = at(estimate, False)
            for _ in range(RETARGETS):
                estimate, choice = state.estimate, state.targets[0].argmax(1)
                # A large drift would excuse any targets. So others must wait for SVI, and then fit better.
                excused = state.misfits and noise is None
                if torch.equal(choice, estimate.layout.choice) or (excused and not svi_rounds):
                    break
                layout, offsets = estimate.layout.choosing(choice)[0], stacked(estimate.points, "offsets")
                anew = match(estimate.flow, codes, offsets, layout, estimate.possible)
                other = at(replace(anew, offset_scale=estimate.offset_scale), True)
                if excused and other.log_likelihood < state.log_likelihood:
                    break
                state = other
        return state

    def trained(self, start: Start, number: int) -> "State":
        """After SVI with the terms, the offsets and the escapes that are called for."""
        before = replace(self.estimate.with_terms(self.terms), offset_scale=self.offset_scale)
        if self.new_escapes:
            escapes = self.approximations[0].laplace.point.escapes
            before = replace(before, points=[replace(point, escapes=escapes) for point in before.points])
        stage = (start.stages.curved if len(before.terms) else start.stages.svi).named(f"SVI, round {number}")
        targets = before.layout.certain if self.misfits else pool(self.targets)
        return self.of(run_svi(before, targets, start.coding.codes, stage), start, number)

    def with_restarts(self, start: Start) -> "State":
        with announced("Laplace approximation", start.stages.svi):
            others, some = (
                range(len(self.approximations), start.effort.restarts),
                start.coding.codes.thinned(EVIDENCE_ROWS),
            )
            found = [approximate(self.estimate, r, some, None, TERM_ROUNDS) for r in others]
            targets = [target_posterior(each, self.estimate.layout)[None] for each in found]
        return replace(
            self, approximations=self.approximations + found, targets=torch.cat([self.targets, *targets])
        )

    @property
    def settled(self) -> bool:
        """Whether more SVI would have the same targets, offsets and escapes, and no terms to fit or misfit to mend."""
        same = (
            not self.retargeted and not self.new_escapes and self.offset_scale <= self.estimate.offset_scale
        )
        return same and not self.misfits and not len(self.terms) and not len(self.estimate.terms)

    @property
    def finished(self) -> bool:
        """Whether SVI could not change the answer at all."""
        return self.settled and self.hardly_drifts

    @property
    def hardly_drifts(self) -> bool:
        return all(each.expected_drift < SLIGHT_DRIFT for each in self.approximations)

    @property
    def new_escapes(self) -> bool:
        return self.approximations[0].laplace.point.escapes.numel() > self.estimate.points[0].escapes.numel()

    @property
    def log_likelihood(self) -> float:
        return self.approximations[0].laplace.value

    @property
    def terms(self) -> Terms:
        """Those for SVI: the probable ones, and if any edge is curved, all that act along edges more than faint.

        A flow that has bent to hide one curve has most likely hidden others. A noise term that is not normal passes for
        curves too, so any probable term brings in the shapes of all.
        """
        allowed, (found, *_) = self.estimate.allowed, self.approximations
        probable, weights = found.laplace.model.terms[found.probable], found.laplace.point.weights
        curved = probable.edges.any(0)
        clear = allowed.acting(curved | (weights.T.abs() > min(WEIGHT_SCALES))) & (allowed.least == 1)
        shapes = (allowed.least == 0) & (len(probable) > 0)
        return allowed[allowed.same(probable).any(1) | (clear & curved.any()) | shapes]

    @property
    def offset_scale(self) -> float:
        return self.approximations[0].best.offsets

    @property
    def misfits(self) -> bool:
        """Whether a restart leaves the largest drift that the prior expects."""
        return any(each.largest_drift > LARGE_DRIFT for each in self.approximations)
