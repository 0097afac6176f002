"""Three latents whose means and scales are nonlinear in their parents."""

from pathlib import Path

from pyro_crl import simulate

from .study import Result, Study, fit_and_score, median_mcc, mixing, right


def run(draw: int, _: Path) -> Result:
    return fit_and_score(simulate(3, mechanisms="location_scale", mixing=mixing(draw), seed=draw), "spearman")


STUDY = Study(run, range(4000, 4010), [right(9), median_mcc(0.985)])
