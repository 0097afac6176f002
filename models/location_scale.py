"""Five draws from the generator of von Kügelgen et al. (2023): a fork with neural location-scale mechanisms."""

from pathlib import Path

from .study import NO_FALSE_LINK, Result, Study, fit_and_score, median_mcc, published, right


def run(draw: int, folder: Path) -> Result:
    return fit_and_score(published(folder / f"location_scale_{draw}.npz"), "spearman")


GOALS = [right(3), median_mcc(0.93), NO_FALSE_LINK]
STUDY = Study(run, range(5), GOALS, data="published")
