"""Fits of perturbation screens, simulated and measured."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from pyro_crl import Posterior, Simulation, metrics

from ..study import Result
from ..systems import files, screens
from ..systems.screens import CONTROLS
from .baselines import log_normalised, placed_by_clustering, supervised_mcc_of_counts
from .calibration import by_environments, claims
from .recovery import auroc, gigabytes, score, timed_fit, verdict
from .shifts import agreement

PATHWAY = ["IFNGR1", "IFNGR2", "JAK2", "STAT1"]
INERT = ["ATF2", "CAV1", "CD86", "ETV7", "IRF7", "MARCH8", "PDCD1LG2", "STAT5A"]
OWN_GENES = {"HS2": "HBE1"}  # an enhancer


def fit(truth: Simulation, **arguments: Any) -> tuple[Posterior, float]:
    return timed_fit(
        truth.to_frame(),
        env_column="environment",
        observational=list(range(CONTROLS)),
        covariates=["batch"],
        **arguments,
    )


def placed(post: Posterior, truth: Simulation) -> float:
    """The share of the guides whose most probable target, or none, is the true one."""
    order = by_environments(post, truth)
    found, true = (
        np.pad(x[CONTROLS:], ((0, 0), (0, len(order) - x.shape[1])))
        for x in (post.model.targets[:, 0, : len(post.latent_names)].numpy(), truth.targets)
    )
    return float((found[:, order] == true).all(1).mean())


def _auroc_of_cells(post: Posterior, truth: Simulation) -> float:
    """Of telling perturbed cells from those that escaped, among the cells of working guides."""
    working = np.flatnonzero(truth.targets.any(1)).tolist()
    p, true = (np.concatenate([each[e] for e in working]) for each in (post.perturbed, truth.perturbed))
    return auroc(p, true)


def simulated(truth: Simulation) -> Result:
    post, seconds = fit(truth)
    result = score(post, truth, seconds) | verdict(post)
    order = metrics.match(post.latents, truth.latents) if result["n_found"] else None
    edges = np.zeros(1) if order is None else post.edge_probs[np.ix_(order, order)][truth.graph]
    return result | {
        "supervised": supervised_mcc_of_counts(truth),
        "placed": placed(post, truth),
        "auroc": _auroc_of_cells(post, truth),
        "edges_found": int((edges > 0.9).sum()),
        "target_claims": claims(post, truth)["target_claims"],
    }


def against_clustering(truth: Simulation) -> Result:
    post, seconds = fit(truth)
    found = {"n": len(post.latent_names), "placed": placed(post, truth), "seconds": seconds}
    return found | {"clustering": placed_by_clustering(truth)} | claims(post, truth) | verdict(post)


def _save_large(experiments: int, folder: Path) -> Simulation:
    truth = screens.large(experiments)
    for e, x in truth.envs.items():
        scipy.sparse.save_npz(
            folder / f"{e}.npz", scipy.sparse.csr_array(x.astype(np.float32)), compressed=False
        )
    return Simulation({}, truth.latents, truth.weights, truth.targets)


def _fit_large(truth: Simulation, folder: Path) -> Result:
    envs = [scipy.sparse.load_npz(folder / f"{e}.npz") for e in truth.latents]
    post, seconds = timed_fit(envs, observational=list(range(CONTROLS)))
    found = {"n": len(post.latent_names), "placed": placed(post, truth)}
    return found | {"seconds": seconds, "gigabytes": gigabytes()}


def large(draw: int, _: Path) -> Result:
    """A draw is the number of experiments. Its fit has a new process, whose peak memory includes the data."""
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        truth = pool.submit(_save_large, draw, Path(folder)).result()
        return pool.submit(_fit_large, truth, Path(folder)).result()


def papalexi(draw: int, folder: Path) -> Result:
    cells = files.papalexi(folder)
    post, seconds = timed_fit(
        cells, env_column="target", observational="NT", covariates=["replicate"], seed=draw
    )
    probs = pd.DataFrame(post.target_probs, post.environments)
    shared = probs.loc[PATHWAY].sum().idxmax()
    genes = cells.drop(columns=["target", "replicate"])
    normalised = pd.DataFrame(log_normalised(genes.to_numpy()), columns=genes.columns)
    return (
        verdict(post)
        | agreement(post, dict(list(normalised.groupby(cells.target))), "NT")
        | {
            "latents": ", ".join(map(str, post.latent_names)),
            "pathway": float(probs.loc[PATHWAY, shared].min()),
            "smad4": float(probs.drop(columns=shared).loc["SMAD4"].max()),
            "inert": int(probs.loc[INERT].sum(axis=1).gt(0.5).sum()),
            "escape": float(1 - post.perturbed["IFNGR1"].mean()),
            "link": max(post.links().probability, default=0.0),
            "seconds": seconds,
            "text": post.summary(),
        }
    )


def tapseq(draw: int, folder: Path) -> Result:
    cells, guides = files.tapseq(draw, folder)
    post, seconds = timed_fit(
        cells, env_column="target", observational="control", covariates=["batch"], seed=draw
    )
    targeted = pd.Series(post.target_probs.sum(1), post.environments)
    high = post.effects().set_index(["environment", "column"]).high
    targets = set(post.environments) - {"control", *guides}
    return verdict(post) | {
        "latents": ", ".join(map(str, post.latent_names)),
        "targeted": int(targeted[guides].gt(0.5).sum()),
        "lowered": int(sum(high[target, OWN_GENES.get(str(target), target)] < 0 for target in targets)),
        "likeliest": float(targeted[guides].max()),
        "link": max(post.links().probability, default=0.0),
        "seconds": seconds,
        "text": post.summary(),
    }
