"""The light tunnel with a true edge from one polariser to the other, made by dropping rows."""

from pathlib import Path

import numpy as np

from .light_tunnel import FILES, POLARISERS, fit, read
from .study import Goal, Result, Study


def run(draw: int, folder: Path) -> Result:
    tables, rng = read(folder, FILES), np.random.default_rng(draw)
    low, high = tables["reference"][POLARISERS].min(), tables["reference"][POLARISERS].max()
    for name in [name for name in tables if name != "pol_2"]:
        scaled = (2 * (tables[name][POLARISERS] - low) / (high - low) - 1).clip(-1, 1)
        tables[name] = tables[name][rng.random(len(scaled)) < (1 + np.tanh(3 * scaled.prod(axis=1))) / 2]
    result = fit(draw, tables)[1]
    return {name: result[name] for name in ("mcc", "polarisers", "other_link", "distinct_targets", "seconds")}


GOALS = [
    Goal("least probable polarisers' link", lambda table: table.polarisers.min(), least=0.9),
    Goal("most probable other link", lambda table: table.other_link.max(), most=0.7),
]
STUDY = Study(run, range(35_000, 35_005), GOALS, data="light_tunnel", slow=True)
