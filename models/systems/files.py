"""Measured and published data, which are read from a folder. ``docs/results.md`` gives their sources."""

from pathlib import Path

import numpy as np
import pandas as pd

from pyro_crl import Simulation

SENSORS = ["current", "ir_1", "ir_2", "ir_3", "vis_1", "vis_2", "vis_3", "angle_1", "angle_2"]
LATENTS = ["red", "green", "blue", "pol_1", "pol_2"]
POLARISERS = LATENTS[3:]
TUNNEL = {"reference": "reference"} | {name: f"{name}_strong" for name in LATENTS}
FIVE_EDGES = [("blue", "green"), ("green", "red"), ("pol_1", "red"), ("green", "pol_2"), ("blue", "pol_2")]

Tables = dict[str, pd.DataFrame]


def published(path: Path) -> Simulation:
    """A benchmark file. It gives no weights, so each edge has the weight 1."""
    with np.load(path) as file:
        return Simulation(
            dict(enumerate(file["x"])), dict(enumerate(file["z"])), file["adjacency"], file["targets"]
        )


def tunnel(folder: Path, **further: str) -> Tables:
    """The light tunnel of Gamella, Peters and Bühlmann (2025), whose true graph is empty."""
    return {name: pd.read_csv(folder / f"uniform_{stem}.csv") for name, stem in (TUNNEL | further).items()}


def tunnel_with_edge(draw: int, folder: Path) -> Tables:
    """Rows are dropped so that one polariser causes the other."""
    tables, rng = tunnel(folder), np.random.default_rng(draw)
    low, high = tables["reference"][POLARISERS].min(), tables["reference"][POLARISERS].max()
    for name in [name for name in tables if name != "pol_2"]:
        scaled = (2 * (tables[name][POLARISERS] - low) / (high - low) - 1).clip(-1, 1)
        tables[name] = tables[name][rng.random(len(scaled)) < (1 + np.tanh(3 * scaled.prod(axis=1))) / 2]
    return tables


def simulated_tunnel(folder: Path) -> Tables:
    """The Causal Chambers' simulation of the tunnel, with ``FIVE_EDGES``."""
    return {name: pd.read_csv(next(folder.glob(f"{name}.csv*"))) for name in ("obs", *LATENTS)}


def papalexi(folder: Path) -> pd.DataFrame:
    """The screen of Papalexi et al. (2021): 25 knock-outs and a control, as raw counts of 299 genes."""
    return pd.read_csv(folder / "papalexi.csv.gz").drop(columns="guide")


def tapseq(draw: int, folder: Path) -> tuple[pd.DataFrame, list[str]]:
    """The screen of Schraivogel et al. (2020), and the random half of its control guides that pose as experiments."""
    cells = pd.read_csv(folder / "tapseq.csv.gz")
    guides = np.random.default_rng(draw).permutation(sorted(set(cells.guide[cells.target == "control"])))[:15]
    cells["target"] = cells.guide.where(cells.guide.isin(guides), cells.target)
    return cells.drop(columns=["cell", "guide"]), guides.tolist()


def bbbc021(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The wells' profiles of Ljosa et al. (2013), and each treatment's compound and mechanism of action."""
    wells = pd.read_csv(folder / "bbbc021.csv.gz")
    treatments = wells.groupby("treatment")[["compound", "moa"]].first()
    return wells.drop(columns=["compound", "concentration", "moa", "well"]), treatments
