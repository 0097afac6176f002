"""Writing a result into an AnnData."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from .._environments.tables import is_annotated

KEY = "crl"


def annotate(adata: Any, latents: pd.DataFrame, perturbed: np.ndarray, loadings: pd.DataFrame) -> None:
    """Rows and columns are matched by name. Nothing is written unless all of it can be."""
    if not is_annotated(adata):
        raise ValueError(
            f"annotate takes an AnnData, not a {type(adata).__name__}. For a table, use to_frame()."
        )
    rows, columns = (
        _places(latents.index, adata.obs_names, "obs"),
        _places(loadings.index, adata.var_names, "var"),
    )
    names, earlier = (
        [f"latent_{name}" for name in latents.columns],
        list(adata.uns.get(KEY, {}).get("obs", ())),
    )
    if taken := [name for name in (*names, "perturbed") if name in adata.obs and name not in earlier]:
        raise ValueError(
            f"adata.obs has a column {taken[0]!r} of its own. Rename it, so that it is not lost."
        )
    if (rows < 0).any():
        warnings.warn(f"{(rows < 0).sum():,} rows of the AnnData were not fitted, and get NaN.", stacklevel=3)

    values = np.where(rows[:, None] < 0, np.nan, np.column_stack([latents.to_numpy(), perturbed])[rows])
    added = pd.DataFrame(values, adata.obs_names, [*names, "perturbed"])
    adata.obs = adata.obs.drop(columns=earlier, errors="ignore").assign(
        **{k: v.to_numpy() for k, v in added.items()}
    )
    adata.obsm[f"X_{KEY}"] = values[:, :-1]
    adata.varm[f"{KEY}_loadings"] = np.where(columns[:, None] < 0, 0, loadings.to_numpy()[columns])
    adata.uns[KEY] = {"latent_names": [str(name) for name in latents.columns], "obs": list(added.columns)}


def _places(fitted: pd.Index, given: pd.Index, axis: str) -> np.ndarray:
    """Of each given name among the fitted ones, or −1."""
    fitted = fitted.map(str)
    if fitted.equals(given):
        return np.arange(len(given))
    if not fitted.is_unique or not given.is_unique:
        raise ValueError(
            f"The {axis}_names are not unique, so they can't be matched. Pass the AnnData as it was fitted, or fit "
            f"after {axis}_names_make_unique()."
        )
    if ((places := fitted.get_indexer(given)) < 0).all():
        raise ValueError(
            f"None of the {axis}_names was fitted. Pass the AnnData that was; for new rows, use transform()."
        )
    return np.asarray(places)
