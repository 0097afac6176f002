"""Everything that a posterior knows, and so everything that its file holds."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from .._environments.records import Columns
from .._inference.assemble import Program
from .._inference.fit import Fit, Notes, Request
from .._model.program import Model
from .diagnostics import Diagnostics
from .fitted import Fitted
from .responses import loadings, reference_rows, reliabilities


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

    @classmethod
    @torch.no_grad()
    def of(cls, request: Request, fit: Fit, effort: str, seed: int) -> "Record":
        data, groups, names = request.data, request.knowledge.groups, _latent_names(request, fit)
        latents = tuple(unmix(fit.program.model, x) for x in data.values)
        reference = reference_rows(data.values, data.observational)
        return cls(
            fit.program,
            fit.notes,
            Diagnostics.of(Fitted(fit.program.model, fit.program.guide), fit.rows),
            data.names,
            data.observational,
            groups,
            names,
            data.columns,
            latents,
            data.indices,
            data.order,
            loadings(fit.program.model, reference),
            reliabilities(fit.program.model, reference),
            effort,
            seed,
        )

    @property
    def best_targets(self) -> np.ndarray:
        """(E, n) booleans, the most probable set of each environment."""
        return self.program.model.targets[:, 0].numpy()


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


@torch.no_grad()
def unmix(model: Model, x: np.ndarray) -> np.ndarray:
    """The latents of (rows, d) values under the model's first graph."""
    z = model._observation.estimate(torch.from_numpy(x)[None], model.graphs.new_zeros((), dtype=torch.long))
    return np.ascontiguousarray(z[0].numpy())
