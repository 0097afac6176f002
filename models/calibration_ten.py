"""The systems of ``calibration_five``, with ten latents."""

from pathlib import Path

from .calibration import fit_and_claim
from .calibration_five import GOALS, system
from .claims import report
from .study import Result, Study


def run(draw: int, _: Path) -> Result:
    return fit_and_claim(system(10, draw))


STUDY = Study(run, range(31_000, 31_008), GOALS, report=report, slow=True)
