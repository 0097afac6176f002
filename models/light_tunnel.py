"""Measurements from the light tunnel of Gamella, Peters and Bühlmann (2025). The true graph is empty."""

from pathlib import Path

import pandas as pd

from pyro_crl import Posterior, metrics

from .shifts import SIGN_GOAL, agreement
from .study import Goal, Result, Study, median_seconds, timed_fit

SENSORS = ["current", "ir_1", "ir_2", "ir_3", "vis_1", "vis_2", "vis_3", "angle_1", "angle_2"]
LATENTS = ["red", "green", "blue", "pol_1", "pol_2"]
POLARISERS = LATENTS[3:]
FILES = {"reference": "reference"} | {name: f"{name}_strong" for name in LATENTS}


def read(folder: Path, files: dict[str, str]) -> dict[str, pd.DataFrame]:
    return {name: pd.read_csv(folder / f"uniform_{stem}.csv") for name, stem in files.items()}


def fit(draw: int, tables: dict[str, pd.DataFrame]) -> tuple[Posterior, Result]:
    post, seconds = timed_fit(tables, observational="reference", columns=SENSORS, n_latents=5, seed=draw)
    pooled = pd.concat(tables[name].head(1000) for name in FILES)
    targets = post.target_probs[1 : len(FILES)]
    links = post.links()
    polarisers = links["first"].isin(POLARISERS) & links.second.isin(POLARISERS)
    return post, {
        "mcc": metrics.mcc(post.transform(tables["reference"]), tables["reference"][LATENTS]),
        "mcc_pooled": metrics.mcc(post.transform(pooled), pooled[LATENTS]),
        "shd": int(post.map_graph.sum()),
        "false_edge": float(post.edge_probs.max()),
        "polarisers": links.probability[polarisers].max(),
        "other_link": links.probability[~polarisers].max(),
        "distinct_targets": int((targets > 0.5).any(0).sum()),
        **agreement(post, {name: table[SENSORS] for name, table in tables.items()}, "reference"),
        "seconds": seconds,
        "text": str(post),
    }


def run(draw: int, folder: Path) -> Result:
    return fit(draw, read(folder, FILES))[1]


def report(table: pd.DataFrame, _: Path) -> None:
    print(f"\n{table.text.iloc[0]}")


GOALS = [
    Goal("least MCC", lambda table: table.mcc.min(), least=0.84),
    Goal("median MCC, pooled", lambda table: table.mcc_pooled.median(), least=0.88),
    Goal("draws with an empty graph", lambda table: table.shd.eq(0).sum(), least=4),
    Goal("most probable polarisers' link", lambda table: table.polarisers.max(), most=0.2),
    Goal("most probable other link", lambda table: table.other_link.max(), most=0.7),
    Goal("fewest distinct targets", lambda table: table.distinct_targets.min(), least=5),
    median_seconds(300),
    SIGN_GOAL,
]
STUDY = Study(run, range(11_000, 11_005), GOALS, data="light_tunnel", report=report)
