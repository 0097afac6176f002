"""The Causal Chambers' simulated tunnel with five edges: as it is, and with noise of 15% in each sensor."""

from pathlib import Path

import numpy as np
import pandas as pd

from pyro_crl import metrics

from .light_tunnel import LATENTS, SENSORS
from .study import Goal, Result, Study, timed_fit, verdict

EDGES = [("blue", "green"), ("green", "red"), ("pol_1", "red"), ("green", "pol_2"), ("blue", "pol_2")]


def run(draw: int, folder: Path) -> Result:
    tables = [pd.read_csv(next(folder.glob(f"{name}.csv*"))) for name in ("obs", *LATENTS)]
    x, noise = np.stack([table[SENSORS] for table in tables]), 0.15 * (draw % 2)
    x = x + noise * x.std((0, 1)) * np.random.default_rng(draw).normal(size=x.shape)
    envs = dict(zip(("obs", *LATENTS), x, strict=True))
    post, seconds = timed_fit(envs, observational="obs", n_latents=5, seed=draw)
    links = post.links()
    true = np.array(
        [(a, b) in EDGES or (b, a) in EDGES for a, b in zip(links["first"], links.second, strict=True)]
    )
    return {
        "noise": noise,
        "mcc": metrics.mcc(post.latents["obs"], tables[0][LATENTS]),
        "found": int(links.probability[true].gt(0.9).sum()),
        "false_link": links.probability[~true].max(),
        "seconds": seconds,
    } | verdict(post)


GOALS = [
    Goal("fewest true links above 0.9", lambda table: table.found.min(), least=4),
    Goal("most probable false link", lambda table: table.false_link.max(), most=0.8),
]
STUDY = Study(run, range(34_000, 34_002), GOALS, data="tunnel_five_edges", slow=True)
