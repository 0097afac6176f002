"""Everything that a posterior knows, and so everything that its file holds."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from .._environments.knowledge import Knowledge
from .._environments.records import Columns, Environments, Measured
from .._environments.shards import Values, for_each
from .._inference.layout import Layout
from .._inference.program import Program
from .._inference.request import Notes, Request
from .._inference.rows import Rows
from .._inference.steps import Fit
from .._inference.training import Curve
from .._model.row_encoder import RowEncoder
from .diagnostics import Diagnostics
from .effects import Line, effects
from .fitted import Fitted
from .provenance import Provenance
from .responses import loadings, reference_rows, reliabilities
from .shifts import Shifts

KEPT_ROWS = 600  # a budget: held-out rows, over all environments
KEPT_VALUES = 1 << 16  # a budget of those, which keeps a file small


@dataclass(frozen=True)
class Record:
    """The model's first n latents are those with names. Any others have no experiment, and count as background."""

    program: Program
    notes: Notes
    diagnostics: Diagnostics
    environments: tuple[Hashable, ...]
    observational: int | None  # a position in ``environments``
    groups: tuple[int, ...]  # for each environment, the first that was known to share its target
    latent_names: tuple[Hashable, ...]
    columns: Columns
    latents: tuple[np.ndarray, ...]
    perturbed: tuple[np.ndarray, ...]
    indices: tuple[pd.Index, ...]
    order: np.ndarray  # from the joined rows of all environments to the order of the input
    loadings: np.ndarray
    reliabilities: list[float] | None  # None without noise
    effort: str
    seed: int
    provenance: Provenance  # only to be shown
    curves: list[Curve]
    held_out: np.ndarray  # (E, rows, ·): some that no flow was trained on, as the observation takes them
    controls: tuple[int, ...] = ()  # the places of all environments that are known to have no intervention
    effects: np.ndarray | None = (
        None  # (3, E, d), as :func:`.effects.effects` gives them; None in a file of format 1
    )
    left_out: tuple[Hashable, ...] = ()  # the groups of a long table that had too few rows
    encoder: RowEncoder | None = None  # with one, the columns are its codes

    @classmethod
    @torch.no_grad()
    def of(
        cls, request: Request, fit: Fit, effort: str, seed: int, provenance: Provenance, progress: bool
    ) -> "Record":
        data, result = request.data, fit.result
        best, sizes = Fitted(result.program.model, result.program.guide), [len(x) for x in data.values]
        n = request.knowledge.n_latents or int(result.layout.targets.any(0).sum())
        # If the fit takes all of an environment's rows for outliers, they are still all that describes it.
        wild = [(mask & ~mask.all()).numpy() for mask in result.outliers.cpu().split(sizes)]
        with tqdm(desc="estimating the latents", bar_format="{desc}", leave=False, disable=not progress):
            latents = for_each(data.values, partial(_latents, best), data.known, range(len(sizes)), wild)
        ordinary, perturbed = data.without(wild), result.perturbed.cpu().double().clamp(0, 1).split(sizes)
        reference = reference_rows(best, ordinary)
        with tqdm(desc="estimating the effects", bar_format="{desc}", leave=False, disable=not progress):
            shifts = Shifts.of(best, ordinary, fit.design_effects.numpy())
            found = effects_of(result.program, shifts, tuple(latents), data, data.names)
        with tqdm(desc="checking the fit", bar_format="{desc}", leave=False, disable=not progress):
            diagnostics = Diagnostics.of(best, fit.rows)
        return cls(
            program=result.program,
            notes=fit.notes,
            diagnostics=diagnostics,
            environments=data.names,
            observational=data.observational,
            groups=request.knowledge.groups,
            latent_names=latent_names(request.data, request.knowledge, result.layout)[:n],
            columns=data.columns,
            latents=tuple(z[:, :n] for z in latents),
            perturbed=tuple(p.numpy() for p in perturbed),
            indices=data.indices,
            order=data.order,
            loadings=loadings(best, reference, latents, perturbed, found[0], shifts)[:, :n],
            reliabilities=reliabilities(best.model, reference),
            effort=effort,
            seed=seed,
            provenance=provenance,
            curves=fit.curves,
            held_out=_some_held_out(fit.rows),
            controls=data.controls,
            effects=found,
            left_out=data.left_out,
        )

    @property
    def n(self) -> int:
        return len(self.latent_names)

    @property
    def all_names(self) -> list[Hashable]:
        """Of all the model's latents."""
        hidden = self.program.model.graphs.shape[-1] - self.n
        return [*self.latent_names, *(f"background {k + 1}" for k in range(hidden))]

    @cached_property
    def graphs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct graphs among the n latents; their probabilities; and the place of each of the model's."""
        whole, probs = self.program.model.graphs.numpy(), self.program.guide.graph_logits.exp().numpy()
        if whole.shape[-1] == self.n:
            return whole, probs, np.arange(len(whole))
        graphs, places = np.unique(whole[:, : self.n, : self.n], axis=0, return_inverse=True)
        probs = np.bincount(places.ravel(), probs)
        order = np.argsort(-probs, kind="stable")
        return graphs[order], probs[order], order.argsort()[places.ravel()]

    @property
    def target_probs(self) -> np.ndarray:
        """(E, n): the probability that each environment intervenes on each named latent."""
        probs = self.program.guide.target_logits.exp()[..., None] * self.program.model.targets[..., : self.n]
        return probs.sum(1).numpy().clip(max=1)

    @property
    def experiments(self) -> list[int]:
        """The places of the environments that are no controls."""
        return [e for e in range(len(self.environments)) if e not in self.controls]

    @property
    def best_targets(self) -> np.ndarray:
        """Booleans over all the model's latents: the most probable set of each environment."""
        return self.program.model.targets[:, 0].numpy()


def effects_of(
    program: Program,
    shifts: Shifts,
    latents: tuple[np.ndarray, ...],
    named: "Record | Environments",
    names: tuple[Hashable, ...],
) -> np.ndarray:
    """``named`` has the controls and the columns, and ``names`` are the environments'."""
    candidates, probs = program.model.targets.numpy(), program.guide.target_logits.exp().numpy()
    places, controls = (
        {name: j for j, name in enumerate(named.columns.fitted) if isinstance(name, str)},
        list(named.controls),
    )
    namesakes = np.array([places.get(str(name), -1) for name in names])
    return effects(shifts, Line.each(candidates, probs, latents, controls), controls, namesakes)


def _latents(best: Fitted, values: Values, known: np.ndarray, e: int, outliers: np.ndarray) -> np.ndarray:
    """The mixing was not fitted to outliers and can send them anywhere, so they are held to the others' range."""
    latents = best.unmix(Measured(values, known), e)
    others = latents[~outliers]
    return np.asarray(latents.clip(others.min(0), others.max(0)))


def _some_held_out(rows: Rows) -> np.ndarray:
    held_out, (environments,), d = rows[rows.held_out], rows.sizes.shape, rows.values.shape[1]
    count = min(int(held_out.sizes.min()), max(2, min(KEPT_ROWS, KEPT_VALUES // d) // environments))
    parts = held_out.values.cpu().split(held_out.sizes.tolist())
    return np.stack([x[torch.randperm(len(x))[:count]] for x in parts])


def latent_names(data: Environments, knowledge: Knowledge, layout: Layout) -> tuple[Hashable, ...]:
    """The user's name for a latent; or that of its first single-target environment; or ``latent_i``."""
    given = knowledge.names
    names: list[Hashable] = []
    for i, (label, anchor) in enumerate(zip(layout.labels, layout.anchors.tolist(), strict=True)):
        if label < len(given):
            names.append(given[label])
            continue
        name = data.names[anchor] if anchor >= 0 and layout.targets[anchor].sum() == 1 else f"latent_{i}"
        while name in given or name in names:
            name = f"{name}_"
        names.append(name)
    return tuple(names)
