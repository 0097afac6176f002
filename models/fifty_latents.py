"""Fifty latents with linear mechanisms, the most that ``infer`` takes."""

from pathlib import Path

from pyro_crl import simulate

from .study import (
    NO_FALSE_LINK,
    Result,
    Study,
    fit_and_score,
    gigabytes,
    median_mcc,
    median_seconds,
    median_shd,
    mixing,
    peak_gigabytes,
)


def run(draw: int, _: Path) -> Result:
    truth = simulate(50, rows=2000, mixing=mixing(draw), seed=draw)
    return fit_and_score(truth) | {"gigabytes": gigabytes()}


GOALS = [median_mcc(0.95), median_shd(5), NO_FALSE_LINK, median_seconds(1800), peak_gigabytes(8)]
STUDY = Study(run, range(12_000, 12_002), GOALS, slow=True)
