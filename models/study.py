"""What a study is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Result = dict[str, Any]


@dataclass(frozen=True)
class Goal:
    """A figure over all draws, and the range that it should lie in."""

    name: str
    measure: Callable[[pd.DataFrame], float]
    least: float = -np.inf
    most: float = np.inf


@dataclass(frozen=True)
class Study:
    """``run(draw, folder)`` fits one draw. ``data`` is the study's folder within ``PYRO_CRL_DATA``, if any."""

    run: Callable[[int, Path], Result]
    draws: Sequence[int]
    goals: Sequence[Goal] = ()
    data: str | None = None
    report: Callable[[pd.DataFrame, Path], None] | None = None
