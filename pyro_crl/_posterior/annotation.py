"""Writing a result into an AnnData."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from .._environments.tables import is_annotated

KEY = "crl"
CHECKED_ROWS = 50  # a budget: fitted rows on which an AnnData must give the fitted latents again

Transform = Callable[..., np.ndarray]


def annotate(
    adata: Any, frame: pd.DataFrame, perturbed: np.ndarray, loadings: pd.DataFrame, transform: Transform
) -> None:
    """Rows and columns are matched by name. Nothing is written unless all of it can be.

    ``frame`` and ``transform`` are the posterior's ``to_frame()`` and ``transform``.
    """
    if not is_annotated(adata):
        raise ValueError(
            f"annotate takes an AnnData, not a {type(adata).__name__}. For a table, use to_frame()."
        )
    rows, columns = (
        _places(frame.index, adata.obs_names, "obs"),
        _places(loadings.index, adata.var_names, "var"),
    )
    names, earlier = [*_keys(loadings.columns), "perturbed"], list(adata.uns.get(KEY, {}).get("obs", ()))
    if taken := [name for name in names if name in adata.obs and name not in earlier]:
        raise ValueError(
            f"adata.obs has a column {taken[0]!r} of its own. Rename it, so that it is not lost."
        )

    values = np.where(rows[:, None] < 0, np.nan, np.column_stack([frame.iloc[:, 1:], perturbed])[rows])
    if (rows < 0).any():
        estimates = _of_unfitted_rows(adata, rows, frame, transform)
        if estimates is None:
            outcome = f'NaN in .obs, and the mean of the controls, 0, in .obsm["X_{KEY}"]'
        else:
            values[rows < 0, :-1], outcome = (
                estimates,
                'their latents from transform(), and NaN for "perturbed"',
            )
        warnings.warn(
            f"{(rows < 0).sum():,} rows of the AnnData were not fitted. They get {outcome}.", stacklevel=3
        )

    adata.obs = adata.obs.drop(columns=earlier, errors="ignore").assign(
        **dict(zip(names, values.T, strict=True))
    )
    adata.obsm[f"X_{KEY}"] = np.nan_to_num(values[:, :-1])  # scanpy's neighbours can't take NaN
    adata.varm[f"{KEY}_loadings"] = np.where(columns[:, None] < 0, 0, loadings.to_numpy()[columns])
    adata.uns[KEY] = {"latent_names": [str(name) for name in loadings.columns], "obs": names}


def _keys(latent_names: pd.Index) -> list[str]:
    """Distinct names for columns of ``.obs``. In anndata's files, a slash would begin a new group."""
    keys: list[str] = []
    for name in latent_names:
        key = re.sub(r"[/\\]", "_", f"latent_{name}")
        while key in keys:
            key += "_"
        keys.append(key)
    return keys


def _of_unfitted_rows(
    adata: Any, rows: np.ndarray, frame: pd.DataFrame, transform: Transform
) -> np.ndarray | None:
    """None if the AnnData no longer holds the values that were fitted, as after normalising."""
    environment = frame.iloc[:, 0].to_numpy()[rows]
    name = environment[(rows >= 0).argmax()]
    some = np.flatnonzero((rows >= 0) & [each == name for each in environment])[:CHECKED_ROWS]
    try:
        again = np.isclose(transform(adata[some], name), frame.iloc[rows[some], 1:], atol=1e-3).all(1)
        return transform(adata[rows < 0]) if again.mean() > 0.5 else None  # an outlier's latents differ
    except ValueError:
        return None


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
