"""The noisy system, in 1,000 columns."""

from pathlib import Path

from .noisy import system
from .study import Result, Study, fit_and_score, gigabytes, median_mcc, median_seconds, peak_gigabytes


def run(draw: int, _: Path) -> Result:
    return fit_and_score(system(draw, n_columns=1000)) | {"gigabytes": gigabytes()}


STUDY = Study(
    run, range(14_000, 14_003), [median_mcc(0.95), median_seconds(600), peak_gigabytes(4)], slow=True
)
