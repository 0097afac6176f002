"""Two latents in two columns, with the flaws of measured data. Half of the draws have a strong edge, and half none."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from pyro_crl import Simulation

from .study import Goal, Result, Study, timed_fit, verdict
from .systems import ROWS, System

FLAWS = ("15% noise", "30% noise", "offsets", "heavy tails", "outliers")


def flaw(draw: int) -> str:
    return FLAWS[draw % 5]


def has_edge(draw: int) -> bool:
    """Each flaw meets each mixing, with an edge and without."""
    return draw // 5 % 4 in (1, 2)


def system(draw: int) -> Simulation:
    base = System.of(2, draw)
    base = replace(base, weights=base.weights * has_edge(draw))
    rng, heavy = base.rng, flaw(draw) == "heavy tails"
    z = base.latents(noise=rng.standard_t(3, (3, ROWS, 2)) / 3**0.5 if heavy else None)
    x = base.mix(z)
    errors = {
        "15% noise": 0.15 * rng.normal(size=x.shape),
        "30% noise": 0.3 * rng.normal(size=x.shape),
        "offsets": 0.1 * rng.normal(size=(3, 1, 2)),
        "outliers": 3 * rng.normal(size=x.shape) * (rng.random((3, ROWS, 1)) < 0.01),
    }
    return base.simulation(x + x.std((0, 1)) * errors.get(flaw(draw), 0), z)


def run(draw: int, _: Path, effort: str = "default") -> Result:
    truth = system(draw)
    post, seconds = timed_fit(truth.envs, effort=effort)
    link = max(post.links().probability, default=0.0)
    return {"flaw": flaw(draw), "edge": bool(truth.graph.any()), "link": link, "seconds": seconds} | verdict(
        post
    )


def found(name: str, table: pd.DataFrame) -> float:
    return float(table.link[table.edge & (table.flaw == name)].gt(0.9).mean())


NO_FALSE_LINK = Goal("most probable false link", lambda table: table.link[~table.edge].max(), most=0.9)
GOALS = [
    NO_FALSE_LINK,
    *(Goal(f"{name}: true links above 0.9", partial(found, name), least=0.7) for name in FLAWS),
]
STUDY = Study(run, range(33_000, 33_050), GOALS, slow=True)
