"""What the experiments did, as the summary, the report and the plots all show it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np

from .record import Record
from .text import TOP

LIKELY = 0.5
SLIGHT = 0.05  # an effect under this share of an experiment's largest is not named beside it


@dataclass(frozen=True)
class Findings:
    """Of all E environments.

    Attributes:
        effects: (3, E, d), the medians and the ends of the intervals.
        certain: (E, d), how far each interval is from 0.
        groups: for each latent, the experiments that more likely than not target it, the strongest first.
        direct: those without a target that change some column; and ``idle``, those that change none.
    """

    effects: np.ndarray
    certain: np.ndarray
    columns: tuple[Hashable, ...]
    groups: list[list[int]]
    direct: list[int]
    idle: list[int]

    @classmethod
    def of(cls, record: Record, effects: np.ndarray) -> Self:
        targeted = record.target_probs > LIKELY
        certain = np.maximum(effects[1], -effects[2]).clip(min=0)
        order = sorted(record.experiments, key=lambda e: -np.linalg.norm(certain[e]))
        rest = [e for e in order if not targeted[e].any()]
        if (
            record.encoder is not None
        ):  # the effects are on a network's codes, and serve only to order the experiments
            certain = np.zeros_like(certain)
        return cls(
            effects,
            certain,
            record.columns.fitted,
            [[e for e in order if own[e]] for own in targeted.T],
            [e for e in rest if certain[e].any()],
            [e for e in rest if not certain[e].any()],
        )

    def strongest(self, experiments: list[int], count: int) -> list[int]:
        """The columns that these surely change by the most. On a latent, those that they probably change follow."""
        mean, low, high = self.effects[:, experiments]
        likely = (
            abs(mean)
            / (high - low + 1e-12)
            * (high > low)
            * any(experiments[0] in own for own in self.groups if experiments)
        )
        sizes = (self.certain[experiments] + 1e-6 * likely).sum(0)
        return [j for j in np.argsort(-sizes, kind="stable")[:count].tolist() if sizes[j] > 0]

    def changes(self, experiments: list[int], count: int = TOP) -> str:
        shown = {
            self.columns[j]: self.effects[0, experiments, j].mean()
            for j in self.strongest(experiments, count)
            if self.certain[experiments, j].any()
        }
        least = SLIGHT * max(map(abs, shown.values()), default=0)
        return ", ".join(f"{name} ({effect:+.2f})" for name, effect in shown.items() if abs(effect) >= least)

    def examples(self, most: int) -> list[int]:
        """Up to so many experiments that did something, shared evenly among the latents and grouped by them."""
        lists = [*self.groups, self.direct]
        ranked = sorted((rank, k, e) for k, own in enumerate(lists) for rank, e in enumerate(own))[:most]
        return list(dict.fromkeys(e for _, _, e in sorted(ranked, key=lambda each: each[1])))


def unit(counts: bool) -> str:
    return "log₂ fold change" if counts else "change in the control's standard deviations"
