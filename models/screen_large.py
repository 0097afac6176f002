"""Time and memory of a sparse screen of 2,000 genes and ten latents. A draw is the number of experiments of 400 cells.

Each fit has a new process, whose peak memory includes the data and torch.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scipy.sparse

from pyro_crl import Simulation

from .screen import CONTROLS, placed, system
from .study import Goal, Result, Study, gigabytes, peak_gigabytes, timed_fit

SEED = 83_000


def _simulate(experiments: int, folder: Path) -> Simulation:
    truth = system(
        SEED, n=10, guides=experiments - CONTROLS, n_columns=2000, rows=400, batches=1, mixing="linear"
    )
    for e, x in truth.envs.items():
        scipy.sparse.save_npz(
            folder / f"{e}.npz", scipy.sparse.csr_array(x.astype(np.float32)), compressed=False
        )
    return Simulation({}, truth.latents, truth.weights, truth.targets)


def _fit(truth: Simulation, folder: Path) -> Result:
    envs = [scipy.sparse.load_npz(folder / f"{e}.npz") for e in truth.latents]
    post, seconds = timed_fit(envs, observational=list(range(CONTROLS)))
    found = {"n": len(post.latent_names), "placed": placed(post, truth)}
    return found | {"seconds": seconds, "gigabytes": gigabytes()}


def run(draw: int, _: Path) -> Result:
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        truth = pool.submit(_simulate, draw, Path(folder)).result()
        return pool.submit(_fit, truth, Path(folder)).result()


GOALS = [
    Goal("longest seconds", lambda table: table.seconds.max(), most=1800),
    peak_gigabytes(4),
    Goal("ratio of the times", lambda table: table.seconds.max() / table.seconds.min(), most=10),
    Goal("ratio of the memories", lambda table: table.gigabytes.max() / table.gigabytes.min(), most=10),
]
STUDY = Study(run, [50, 500], GOALS, slow=True)
