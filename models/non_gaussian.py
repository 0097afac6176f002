"""Two latents whose noise is skewed or bimodal."""

from pathlib import Path

from pyro_crl import simulate

from .study import Result, Study, fit_and_score, median_mcc, mixing, right


def run(draw: int, _: Path) -> Result:
    truth = simulate(noise_shape="skewed" if draw % 4 < 2 else "bimodal", mixing=mixing(draw), seed=draw)
    return fit_and_score(truth, "spearman")


STUDY = Study(run, range(5000, 5010), [right(9), median_mcc(0.985)])
