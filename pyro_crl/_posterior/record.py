"""Everything that a posterior knows, and so everything that its file holds."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from .._environments.records import Columns
from .._inference.fit import Fit
from .._inference.program import Program
from .._inference.request import Notes, Request
from .._inference.rows import Rows
from .._inference.training import Curve
from .diagnostics import Diagnostics
from .fitted import Fitted
from .provenance import Provenance
from .responses import loadings, reference_rows, reliabilities

KEPT_ROWS = 600  # held out, over all environments
KEPT_VALUES = 1 << 16


@dataclass(frozen=True)
class Record:
    program: Program
    notes: Notes
    diagnostics: Diagnostics
    environments: tuple[Hashable, ...]
    observational: int | None  # a position in ``environments``
    groups: tuple[int, ...]  # for each environment, the first that was known to share its target
    latent_names: tuple[Hashable, ...]
    columns: Columns
    latents: tuple[np.ndarray, ...]
    indices: tuple[pd.Index, ...]
    order: np.ndarray  # from the joined rows of all environments to the order of the input
    loadings: np.ndarray
    reliabilities: list[float] | None  # None without noise
    effort: str
    seed: int
    provenance: Provenance  # only to be shown
    curves: list[Curve]
    held_out: np.ndarray  # (E, rows, d), some of those that no flow was trained on

    @classmethod
    @torch.no_grad()
    def of(cls, request: Request, fit: Fit, effort: str, seed: int, provenance: Provenance) -> "Record":
        data, best = request.data, Fitted(fit.program.model, fit.program.guide)
        outliers = fit.outliers.split([len(x) for x in data.values])
        latents = tuple(_winsorised(best.unmix(x, e), outliers[e].numpy()) for e, x in enumerate(data.values))
        reference = reference_rows(data.values, data.observational)
        return cls(
            program=fit.program,
            notes=fit.notes,
            diagnostics=Diagnostics.of(best, fit.rows),
            environments=data.names,
            observational=data.observational,
            groups=request.knowledge.groups,
            latent_names=_latent_names(request, fit),
            columns=data.columns,
            latents=latents,
            indices=data.indices,
            order=data.order,
            loadings=loadings(best, reference),
            reliabilities=reliabilities(fit.program.model, reference),
            effort=effort,
            seed=seed,
            provenance=provenance,
            curves=fit.curves,
            held_out=_some_held_out(fit.rows),
        )

    @property
    def best_targets(self) -> np.ndarray:
        """(E, n) booleans, the most probable set of each environment."""
        return self.program.model.targets[:, 0].numpy()


def _winsorised(latents: np.ndarray, outliers: np.ndarray) -> np.ndarray:
    """The mixing was not fitted to outliers and can send them anywhere, so they are held to the others' range."""
    others = latents if outliers.all() else latents[~outliers]
    return np.asarray(latents.clip(others.min(0), others.max(0)))


def _some_held_out(rows: Rows) -> np.ndarray:
    held_out, (environments,), d = rows[rows.held_out], rows.sizes.shape, rows.values.shape[1]
    count = min(int(held_out.sizes.min()), max(2, min(KEPT_ROWS, KEPT_VALUES // d) // environments))
    parts = held_out.values.cpu().split(held_out.sizes.tolist())
    return np.stack([x[torch.randperm(len(x))[:count]] for x in parts])


def _latent_names(request: Request, fit: Fit) -> tuple[Hashable, ...]:
    """The user's name for a latent; or that of its first single-target environment; or ``latent_i``."""
    given, layout = request.knowledge.names, fit.layout
    names: list[Hashable] = []
    for i, (label, anchor) in enumerate(zip(layout.labels, layout.anchors.tolist(), strict=True)):
        if label < len(given):
            names.append(given[label])
            continue
        name = (
            request.data.names[anchor] if anchor >= 0 and layout.targets[anchor].sum() == 1 else f"latent_{i}"
        )
        while name in given or name in names:
            name = f"{name}_"
        names.append(name)
    return tuple(names)
