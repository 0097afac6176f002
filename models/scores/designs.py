"""Whether a screen's sure targets are true: in designs that can fake one, in halves of the data, and on plates."""

from pathlib import Path

import numpy as np
import pandas as pd

from pyro_crl import Posterior

from ..study import Result
from ..systems import designs, files
from .calibration import SURE, target_claims
from .recovery import timed_fit, verdict
from .screens import PATHWAY


def simulated(draw: int, _: Path) -> Result:
    truth, table, arguments = designs.design(draw)
    post, seconds = timed_fit(table, env_column="environment", observational=0, **arguments)
    errors = abs(target_claims(post.target_probs) - target_claims(truth.targets))
    found = {"kind": designs.kind(draw), "n": len(post.latent_names), "worst_error": float(errors.max())}
    return found | verdict(post) | {"seconds": seconds}


def _shared(post: Posterior) -> pd.DataFrame:
    """The probability that each two environments share a latent. The diagonal is that of having one."""
    probs = post.target_probs @ post.target_probs.T
    np.fill_diagonal(probs, post.target_probs.sum(1))
    return pd.DataFrame(probs, post.environments, post.environments)


def papalexi_halves(draw: int, folder: Path) -> Result:
    cells = files.papalexi(folder)
    half = np.random.default_rng(draw).random(len(cells)) < 0.5
    fits = [
        timed_fit(cells[rows], env_column="target", observational="NT", covariates=["replicate"])
        for rows in (half, ~half)
    ]
    first, second = _shared(fits[0][0]).align(_shared(fits[1][0]))
    opposed = ((first > SURE) & (second < 1 - SURE)) | ((second > SURE) & (first < 1 - SURE))
    return {
        "opposed": int(np.triu(opposed).sum()),
        "in_question": ", ".join(opposed.index[opposed.any()]),
        "pathway": float(min(each.loc[PATHWAY, PATHWAY].min(axis=None) for each in (first, second))),
        "seconds": sum(seconds for _, seconds in fits),
    }


def bbbc021(draw: int, folder: Path) -> Result:
    wells, treatments = files.bbbc021(folder)
    post, seconds = timed_fit(
        wells, env_column="treatment", observational="DMSO", covariates=["plate"], seed=draw
    )
    compound, mechanism = treatments.loc[post.environments].to_numpy().T
    pairs = np.triu(compound[:, None] != compound)
    sure, alike = _shared(post).to_numpy()[pairs] >= SURE, (mechanism[:, None] == mechanism)[pairs]
    return verdict(post) | {
        "n": len(post.latent_names),
        "outliers": post._record.notes.rows_left_out / len(wells),
        "precision": float((sure & alike).sum() / max(sure.sum(), 1)),
        "recall": float(sure[alike].mean()),
        "seconds": seconds,
        "text": post.summary(),
    }
