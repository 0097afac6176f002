"""The draws of ``noisy``, with 15% of the values missing."""

from pathlib import Path

from . import noisy
from .study import Result, Study, fit_and_score, median_shd, n_found


def run(draw: int, _: Path) -> Result:
    return fit_and_score(noisy.system(draw, missing=0.15))


STUDY = Study(run, noisy.STUDY.draws, [n_found(4), median_shd(2)], slow=True)
