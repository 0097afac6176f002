"""Fits of the light tunnel."""

from pathlib import Path

import numpy as np
import pandas as pd

from pyro_crl import Posterior, metrics

from ..study import Result
from ..systems import files
from ..systems.files import FIVE_EDGES, LATENTS, POLARISERS, SENSORS, TUNNEL, Tables
from .recovery import timed_fit, verdict
from .shifts import agreement


def _fit(draw: int, tables: Tables) -> tuple[Posterior, Result]:
    post, seconds = timed_fit(tables, observational="reference", columns=SENSORS, n_latents=5, seed=draw)
    pooled = pd.concat(tables[name].head(1000) for name in TUNNEL)
    targets = post.target_probs[1 : len(TUNNEL)]
    links = post.links()
    polarisers = links["first"].isin(POLARISERS) & links.second.isin(POLARISERS)
    return post, {
        "mcc": metrics.mcc(post.transform(tables["reference"]), tables["reference"][LATENTS]),
        "mcc_pooled": metrics.mcc(post.transform(pooled), pooled[LATENTS]),
        "shd": int(post.map_graph.sum()),
        "false_edge": float(post.edge_probs.max()),
        "false_link": float(links.probability.max()),
        "polarisers": links.probability[polarisers].max(),
        "other_link": links.probability[~polarisers].max(),
        "distinct_targets": int((targets > 0.5).any(0).sum()),
        **agreement(post, {name: table[SENSORS] for name, table in tables.items()}, "reference"),
        "seconds": seconds,
        "text": str(post),
    }


def as_measured(draw: int, folder: Path) -> Result:
    return _fit(draw, files.tunnel(folder))[1]


def with_null(draw: int, folder: Path) -> Result:
    """With a further experiment that barely moves any sensor."""
    post, result = _fit(draw, files.tunnel(folder, l_11="l_11_mid"))
    return result | {"null_targets": float(post.target_probs[-1].sum())}


def with_edge(draw: int, folder: Path) -> Result:
    result = _fit(draw, files.tunnel_with_edge(draw, folder))[1]
    return {name: result[name] for name in ("mcc", "polarisers", "other_link", "distinct_targets", "seconds")}


def five_edges(draw: int, folder: Path) -> Result:
    """Odd draws have noise of 15% in each sensor."""
    tables = files.simulated_tunnel(folder)
    x, noise = np.stack([table[SENSORS] for table in tables.values()]), 0.15 * (draw % 2)
    x = x + noise * x.std((0, 1)) * np.random.default_rng(draw).normal(size=x.shape)
    envs = dict(zip(tables, x, strict=True))
    post, seconds = timed_fit(envs, observational="obs", n_latents=5, seed=draw)
    links = post.links()
    true = np.array(
        [
            (a, b) in FIVE_EDGES or (b, a) in FIVE_EDGES
            for a, b in zip(links["first"], links.second, strict=True)
        ]
    )
    return {
        "noise": noise,
        "mcc": metrics.mcc(post.latents["obs"], tables["obs"][LATENTS]),
        "found": int(links.probability[true].gt(0.9).sum()),
        "false_link": links.probability[~true].max(),
        "seconds": seconds,
    } | verdict(post)


def report(table: pd.DataFrame, _: Path) -> None:
    print(f"\n{table.text.iloc[0]}")
