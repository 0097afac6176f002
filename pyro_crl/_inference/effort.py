"""What each level of ``effort`` buys. Step counts are limits: a stage that converges ends sooner."""

from dataclasses import dataclass, replace
from typing import Self

from .._model.graphs import MAX_LISTED
from .rows import Rows
from .training import Stage

PROBE_STEPS = 400
USUAL_ROWS = 30_000  # for which the steps are given. More rows determine a flow more exactly, so it gets more


@dataclass(frozen=True)
class Effort:
    starts: int  # flows in the warm-up
    restarts: int  # how many of them go on; at least two, so that they can be compared
    rounds: int
    reduction_steps: int
    warm_up_steps: int
    refine_steps: int
    opening_steps: int
    tolerance: float  # nats a row

    def given(self, n: int) -> Self:
        """Beyond five latents a flow gains more from further steps than from further starts."""
        if n <= MAX_LISTED:
            return self
        restarts = max(2, self.restarts - 1)
        return replace(self, starts=restarts, restarts=restarts, warm_up_steps=self.warm_up_steps * n // MAX_LISTED)


EFFORTS = {
    "quick": Effort(3, 2, 1, 800, warm_up_steps=300, refine_steps=150, opening_steps=100, tolerance=4e-3),
    "default": Effort(4, 2, 2, 2500, warm_up_steps=500, refine_steps=300, opening_steps=200, tolerance=1e-3),
    "thorough": Effort(
        6, 4, 3, 6000, warm_up_steps=2000, refine_steps=1000, opening_steps=533, tolerance=3e-4
    ),
}


@dataclass(frozen=True)
class Stages:
    """The length and pace of each kind of training."""

    probe: Stage  # a short reduction, to choose its start and to look for noise
    reduction: Stage
    opening: Stage  # of noisy instruments, on the first codes
    instruments: Stage
    noise: Stage  # the same under targets, with the signal fixed
    warm_up: Stage
    ordered: Stage  # a warm-up with curved mechanisms
    svi: Stage
    curved: (
        Stage  # SVI with further terms. A warm flow has bent to hide those, and has far to go to undo that
    )

    @classmethod
    def of(cls, effort: Effort, rows: Rows, n: int, base: Stage) -> Self:
        """``base`` has the usual learning rate, and all that the stages share."""
        worth = len(rows.values)
        usual = effort.tolerance + 2 / worth
        patient = max(4, worth * n // 50_000)  # with more to learn, gains come more slowly than the noise
        share = max(0.6, (len(rows.values) / USUAL_ROWS) ** 0.25)

        def stage(
            name: str, steps: float, pace: int = 1, tolerance: float = usual, patience: int = 4
        ) -> Stage:
            rate = pace * base.rate
            return replace(
                base, name=name, rate=rate, max_steps=round(steps), tolerance=tolerance, patience=patience
            )

        return cls(
            probe=stage("probing columns", min(effort.reduction_steps, PROBE_STEPS), pace=3, tolerance=0.02),
            reduction=stage("reducing columns", share * effort.reduction_steps / 3, pace=3, tolerance=5 * usual),
            opening=stage("starting instruments", effort.opening_steps),
            instruments=stage("fitting instruments", effort.reduction_steps, tolerance=5 * usual, patience=8),
            noise=stage("fitting noise", effort.reduction_steps // 3, pace=2, patience=8),
            warm_up=stage("warming up", share * effort.warm_up_steps, pace=9, patience=patient),
            ordered=stage("warming up in order", 2 * share * effort.warm_up_steps, pace=6, patience=2 * patient),
            svi=stage("SVI", share * effort.refine_steps, pace=2, patience=patient),
            curved=stage("SVI", share * effort.refine_steps * max(1, n / 3), pace=4, patience=patient),
        )

    @staticmethod
    def of_screen(effort: Effort, base: Stage) -> Stage:
        """The SVI of its surface."""
        steps = 2 * effort.warm_up_steps
        return replace(base, name="SVI", rate=4 * base.rate, max_steps=steps, tolerance=5 * effort.tolerance)
