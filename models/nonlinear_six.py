"""Six latents whose means and scales are nonlinear in their parents."""

from pathlib import Path

from pyro_crl import simulate

from .study import CURVED_GOALS, Result, Study, fit_and_score, mixing


def run(draw: int, _: Path) -> Result:
    return fit_and_score(simulate(6, mechanisms="location_scale", mixing=mixing(draw), seed=draw), "spearman")


STUDY = Study(run, range(16_000, 16_005), CURVED_GOALS, slow=True)
