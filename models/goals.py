"""Figures over a study's draws, each with the range that it should lie in."""

import numpy as np
import pandas as pd

from .scores.calibration import SURE, brier_score, calibration_error, pooled
from .study import Goal


def over(summary: str, column: str, least: float = -np.inf, most: float = np.inf) -> Goal:
    """``summary`` is the sum, mean, median, min or max of a column of the results."""
    return Goal(f"{summary} of {column}", lambda table: float(table[column].agg(summary)), least, most)


def share(part: str, whole: str, least: float) -> Goal:
    return Goal(f"{part} / {whole}", lambda table: table[part].sum() / table[whole].sum(), least=least)


def count(condition: str, least: float = -np.inf, most: float = np.inf) -> Goal:
    """Of the draws that meet a pandas query."""
    return Goal(f"draws with {condition}", lambda table: len(table.query(condition)), least, most)


def right(least: int) -> Goal:
    return count("right", least)


def mcc(least: float) -> Goal:
    return over("median", "mcc", least)


def shd(most: int) -> Goal:
    return over("median", "shd", most=most)


def seconds(most: float) -> Goal:
    return over("median", "seconds", most=most)


def gigabytes(most: float) -> Goal:
    return over("max", "gigabytes", most=most)


def short_of_supervision(column: str, most: float) -> Goal:
    return Goal("median MCC short of supervision", lambda t: (t.supervised - t[column]).median(), most=most)


def calibrated(most: float, kind: str = "edge") -> Goal:
    return Goal(
        f"calibration error of {kind}s", lambda t: calibration_error(pooled(t, f"{kind}_claims")), most=most
    )


def brier(most: float) -> Goal:
    return Goal("Brier score", brier_score, most=most)


def sure_and_true(least: float, kind: str) -> Goal:
    def measure(table: pd.DataFrame) -> float:
        found = pooled(table, f"{kind}_claims")
        return float(found.true[found.p > SURE].mean())

    return Goal(f"share that are true, of the {kind}s above {SURE}", measure, least=least)


def links_found(flaw: str) -> Goal:
    return Goal(
        f"{flaw}: true links above 0.9", lambda t: t.link[t.edge & (t.flaw == flaw)].gt(0.9).mean(), least=0.7
    )


def scene_mcc(scene: str) -> Goal:
    return Goal(f"{scene}: median MCC", lambda table: table.mcc[table.scene == scene].median(), least=0.96)


def growth(column: str) -> Goal:
    return Goal(
        f"largest {column} / smallest", lambda table: table[column].max() / table[column].min(), most=10
    )


def _brier_ratio(table: pd.DataFrame) -> float:
    """The prior gives each ordered pair of latents an edge with probability ¼."""
    return brier_score(table) / float(((pooled(table, "edge_claims").true - 0.25) ** 2).mean())


def _dismissed_and_true(table: pd.DataFrame) -> float:
    found = pooled(table, "edge_claims")
    return float(found.true[found.p < 0.02].mean())


def _widest_range(table: pd.DataFrame) -> float:
    return float(np.ptp(table.filter(like="link").to_numpy(), axis=0).max())


def _influences(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(table.influences.sum(), columns=["true", "estimate", "low", "high"])


def _advantage(table: pd.DataFrame) -> float:
    gains = table.random - table.suggested
    return float(gains.mean() / gains.sem())


NO_FALSE_LINK = over("max", "false_link", most=0.9)
NO_FALSE_LINK_OF_TWO = Goal("most probable false link", lambda table: table.link[~table.edge].max(), most=0.9)
RIGHT_SIGNS = over("sum", "wrong_signs", most=0)
BEATS_THE_PRIOR = Goal("Brier score over the prior's", _brier_ratio, most=0.7)
RIGHTLY_DISMISSED = Goal("share that are true, of the edges below 0.02", _dismissed_and_true, most=0.03)
STEADY = Goal("widest range of a link's probability", _widest_range, most=0.3)
BEATS_CLUSTERING = Goal(
    "share placed, beyond clustering's", lambda t: (t.placed - t.clustering).mean(), least=1e-9
)
BEATS_CHANCE = Goal("Brier score below a random choice's, in standard errors", _advantage, least=2)
INFLUENCES = [
    Goal(
        "median error of an influence",
        lambda t: _influences(t).eval("abs(estimate / true - 1)").median(),
        most=0.1,
    ),
    Goal(
        "share of intervals that cover",
        lambda t: _influences(t).eval("low <= true <= high").mean(),
        least=0.8,
    ),
]
COVERAGE = [
    Goal("share of effects covered, counts", lambda t: t.covered[t.counts].mean(), 0.85, 0.95),
    Goal("share of effects covered, continuous", lambda t: t.covered[~t.counts].mean(), 0.85, 0.95),
]
