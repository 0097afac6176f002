"""Small screens whose design can fake a target: a lopsided batch, wells, and counts that are scaled to a million."""

from typing import Any

import numpy as np
import pandas as pd

from pyro_crl import Simulation, simulate

# A control, two guides on each latent, and two that do nothing.
TARGETS = np.array([-1, 0, 0, 1, 1, -1, -1])[:, None] == np.arange(2)
KINDS = ("lopsided", "balanced", "wells", "named wells", "per million")
BATCH_EFFECT = 0.3  # on a gene's log-mean, in half of the draws


def kind(draw: int) -> str:
    return KINDS[draw % len(KINDS)]


def design(draw: int) -> tuple[Simulation, pd.DataFrame, dict[str, Any]]:
    """The truth, its long table, and the further arguments of ``infer``."""
    wells = 2 if "wells" in kind(draw) else 1
    sizes: dict[str, Any] = {"n_columns": 60, "rows": 250, "depth": 2000, "replicates": wells}
    truth = simulate(2, targets=TARGETS, intervened_means=2.5, mixing="linear", seed=draw, **sizes)
    table, rng = truth.to_frame(), np.random.default_rng([draw, 3])
    genes = table.filter(like="x")
    if kind(draw) == "per million":
        return truth, table.assign(**1e6 * genes.div(genes.sum(axis=1), axis=0)), {}
    if kind(draw) == "named wells":
        return truth, table, {"replicates": "replicate"}
    if kind(draw) == "wells":
        return truth, table.drop(columns="replicate"), {}
    second = rng.random(len(table)) < 0.5
    if kind(draw) == "lopsided":  # it holds the guides on one latent, and three cells of the control
        second = table.environment.isin([3, 4]).to_numpy() | (np.arange(len(table)) < 3)
    kept = np.exp(-np.abs(rng.normal(0, BATCH_EFFECT * (draw % 2), genes.shape[1])) * second[:, None])
    table[genes.columns] = rng.binomial(genes.to_numpy(int), kept)
    return truth, table.assign(batch=second), {"covariates": ["batch"]}
