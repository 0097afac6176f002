"""Five latents in 50 columns, each with noise of 30% of its standard deviation."""

from pathlib import Path
from typing import Any

from pyro_crl import Simulation, metrics, simulate

from .study import Goal, Result, Study, median_shd, mixing, n_found, score, timed_fit
from .supervised import supervised_mcc

N = 5


def system(draw: int, n_columns: int = 50, **changes: Any) -> Simulation:
    return simulate(
        N, n_columns=n_columns, rows=5000, measurement_noise=0.3, mixing=mixing(draw), seed=draw, **changes
    )


def against_supervision(truth: Simulation) -> Result:
    post, seconds = timed_fit(truth.envs)
    result = score(post, truth, seconds)
    own = metrics.mcc(post.latents[0], truth.latents[0]) if result["n_found"] else 0.0
    return result | {"mcc_observational": own, "supervised": supervised_mcc(truth), "noise": post.noise}


def shortfall(most: float) -> Goal:
    return Goal(
        "median MCC short of supervision", lambda t: (t.supervised - t.mcc_observational).median(), most=most
    )


def run(draw: int, _: Path) -> Result:
    return against_supervision(system(draw))


STUDY = Study(run, range(12_000, 12_005), [n_found(4), shortfall(0.03), median_shd(2)])
