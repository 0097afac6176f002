"""Whether the library does as well as on record, over some sixty small systems compared in pairs.

One fit can go either way by chance, so nothing is judged on one system. The comparison fails if the sure claims that
are false are more than on record, or if the mean of a score is worse by two standard errors of the paired differences.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.stats import spearmanr

from pyro_crl import Posterior, Simulation

from .runner import Task
from .scores.calibration import SURE, by_environments, target_claims
from .scores.recovery import timed_fit
from .study import Result, Study
from .systems.assorted import KINDS

RECORD = Path(__file__).with_name("regress.csv")
FIRST_DRAW = 90_000
LOSSES = ["latent_error", "graph_brier", "target_brier"]
STANDARD_ERRORS = 2
DECIMALS = 4  # of a score, so that rounding errors make no difference


def tasks() -> list[Task]:
    """Each kind has draws of its own."""
    return [
        Task(f"regress/{kind}", Study(partial(_fit, kind), ()), FIRST_DRAW + 100 * place + k, Path())
        for place, (kind, (_, count)) in enumerate(KINDS.items())
        for k in range(count)
    ]


def _fit(kind: str, draw: int, _: Path) -> Result:
    problem = KINDS[kind][0](draw)
    post, seconds = timed_fit(problem.data, **problem.arguments)
    checksum = np.nanmean(np.abs(np.concatenate(list(problem.truth.envs.values()))))
    links = post.links()
    return scores(post, problem.truth) | {
        "pairs": len(links),
        "confounded": int((links.confounded > 0.5).sum()),  # no system has a hidden common cause
        "checksum": float(f"{checksum:.7g}"),
        "seconds": round(seconds, 1),
    }


def scores(post: Posterior, truth: Simulation) -> Result:
    """The ``LOSSES`` of one fit, and the number of its claims that are sure and false.

    A claim is that an experiment acts, that two experiments share a latent, that two latents are linked, or that one
    causes another. A latent that no experiment targets can't be found, so it is not scored. One that the fit
    missed has no edges in the losses, and no claim is made of those.
    """
    targeted = np.asarray(truth.targets.any(0))
    order = by_environments(post, truth)
    found = np.pad(post.edge_probs, (0, len(order) - len(post.edge_probs)))[np.ix_(order, order)]
    true = np.pad(truth.graph & targeted & targeted[:, None], (0, len(order) - len(truth.graph)))
    graph_errors = abs(_graph_claims(found) - _graph_claims(true))
    present = order < len(post.edge_probs)
    claimed = _graph_claims(np.outer(present, present)) > 0
    target_errors = abs(target_claims(post.target_probs) - target_claims(truth.targets))
    losses = _latent_error(post, truth), np.mean(graph_errors**2), np.mean(target_errors**2)
    return {name: round(float(loss), DECIMALS) for name, loss in zip(LOSSES, losses, strict=True)} | {
        "sure_and_false": int((graph_errors[claimed] > SURE).sum() + (target_errors > SURE).sum())
    }


def _graph_claims(edges: np.ndarray) -> np.ndarray:
    pairs, edges = np.triu_indices(len(edges), 1), edges.astype(float)
    return np.concatenate([edges[pairs], edges.T[pairs], (edges + edges.T)[pairs]])


def _latent_error(post: Posterior, truth: Simulation) -> float:
    """One less the MCC by ranks, in which a true latent that has no match counts as 0."""
    true = np.concatenate(list(truth.latents.values()))[:, truth.targets.any(0)]
    found = np.concatenate(list(post.latents.values()))
    if not true.size or not found.size:
        return float(true.size > 0)
    correlations = np.array([[abs(spearmanr(a, b).statistic) for b in found.T] for a in true.T])
    return 1 - correlations[linear_sum_assignment(correlations, maximize=True)].sum() / true.shape[1]


def compare(table: pd.DataFrame, record: pd.DataFrame) -> pd.DataFrame:
    """A row for each figure: its value on record and now, the most that it may rise, and whether it is ``worse``."""
    now, before = table.set_index("draw"), record.set_index("draw").reindex(table.draw)
    if (changed := ~np.isclose(now.checksum, before.checksum, rtol=1e-5)).any():
        raise ValueError(
            f"The data of draws {now.index[changed].tolist()} are not those on record, so their fits can't be "
            "compared. Undo the change to the simulation, or record the released library on the new data."
        )
    pooled = dict.fromkeys(LOSSES, "mean") | {"sure_and_false": "sum"}
    figures = pd.DataFrame({"record": before.agg(pooled), "now": now.agg(pooled)})
    errors = (now[LOSSES] - before[LOSSES]).sem().reindex(figures.index, fill_value=0)
    figures["may_rise_by"] = STANDARD_ERRORS * errors
    figures["worse"] = ~(figures.now - figures.record <= figures.may_rise_by)
    return figures.rename_axis("figure").reset_index()


def changes(table: pd.DataFrame, record: pd.DataFrame) -> pd.DataFrame:
    """For each kind of system: the mean change of each figure, and the median ratio of the times."""
    now, before = (each.set_index(["study", "draw"]) for each in (table, record))
    change = (now - before)[[*LOSSES, "sure_and_false"]].groupby("study", sort=False).mean()
    return change.assign(time_ratio=(now.seconds / before.seconds).groupby("study").median()).reset_index()
