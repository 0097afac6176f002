"""What each level of ``effort`` buys. Step counts are limits: a stage that converges ends sooner."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from .._model.graphs import MAX_FULL, MAX_LISTED
from .rows import Rows
from .training import Stage

# For which the budgets of steps are given. More rows determine a flow more exactly, so it gets more.
USUAL_ROWS = 30_000
FEW_ROWS = 0.15  # the share of those under which the steps fall no further


@dataclass(frozen=True)
class Effort:
    starts: int  # flows in the warm-up without offsets
    offset_starts: int  # and with them
    ordered_starts: (
        int  # flows in a causal order. Only a few in a hundred escape the local optima that fold a sheet
    )
    chains: int  # of the posterior, and the warm flows that go on; at least two, so that they can be compared
    rounds: int
    length: float  # of every stage, relative to the default's

    def given(self, n: int) -> Self:
        """Beyond five latents a flow gains more from further steps than from further starts."""
        if n <= MAX_LISTED:
            return self
        chains = max(2, self.chains - 1)
        return replace(self, starts=chains, offset_starts=chains - 1, chains=chains)

    def stage(
        self, base: Stage, name: str, steps: tuple[float, float], pace: float, tolerance: float
    ) -> Stage:
        """From the least and the most steps under the default effort, and a multiple of the usual learning rate."""
        least, most = (round(self.length * each) for each in steps)
        rate, tolerance = pace * base.rate, tolerance / self.length
        return replace(base, name=name, rate=rate, min_steps=least, max_steps=most, tolerance=tolerance)


EFFORTS = {
    "quick": Effort(2, 2, 24, 2, 1, 0.45),
    "default": Effort(3, 3, 48, 2, 2, 1.0),
    "thorough": Effort(6, 8, 144, 4, 3, 3.0),
}


@dataclass(frozen=True)
class Stages:
    """The length and pace of each kind of training."""

    probe: Stage  # a short reduction, to choose its start and to look for noise
    reduction: Stage
    opening: Stage  # of noisy instruments, on the first codes
    instruments: Stage
    noise: Stage  # the same under targets, with the signal fixed. Targets that start far off need many steps
    warm_up: Stage
    ordered: Stage  # a warm-up with curved mechanisms
    svi: Stage
    curved: (
        Stage  # SVI with further terms. A warm flow has bent to hide those, and has far to go to undo that
    )

    @classmethod
    def of(cls, effort: Effort, rows: Rows, n: int, base: Stage) -> Self:
        """``base`` has the usual learning rate, and all that the stages share."""
        more = max(FEW_ROWS, len(rows.values) / USUAL_ROWS) ** 0.25
        longest, curved = 1400 * more * max(1, n / 10) ** 0.5, 600 * more * max(1, n / 4)
        shortest = min(longest, 330 * more * max(1, n / MAX_LISTED) ** 1.5)
        stage = partial(effort.stage, base)
        warm_up = stage("warming up", (shortest, longest), min(10, 5 + n / 2), 0.03 * min(n, 4))
        if n > MAX_FULL:  # a deeper flow. Its steps take a few environments each, and a check takes all
            warm_up = replace(stage("warming up", (longest, 2.5 * longest), 6, 0.12), check_every=400)
        return cls(
            probe=stage("probing columns", (400, 400), 3, 0),
            reduction=stage("reducing columns", (400 * more, 800 * more**2), 3, 0.05),
            opening=stage("starting instruments", (150, 150), 2, 0),
            instruments=stage("fitting instruments", (1200, 1200), 2, 0),
            noise=stage("fitting noise", (350, 1400), 3, 0.02),
            warm_up=warm_up,
            ordered=stage("warming up in order", (1000 * more, 1000 * more), 6, 0),
            svi=replace(stage("SVI", (100 * more, 600 * more), 1.2, 0.005 * n), check_every=25),
            curved=stage("SVI", (420 * more, curved), 4, 0.003 * n),
        )

    @staticmethod
    def of_screen(effort: Effort, base: Stage) -> Stage:
        """The SVI of its surface."""
        return effort.stage(base, "SVI", (500, 1000), 4, 0.02)
