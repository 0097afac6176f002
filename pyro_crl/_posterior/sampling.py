"""New rows, from a fitted environment or under interventions of the user's choice."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from .._environments.tables import listing
from .._model.mixing import Mixing
from .fitted import Fitted
from .record import Record

QUANTILE_ROWS = 20_000  # a budget, for an error of 0.01 standard deviations in a median
VALUES_AT_ONCE = 1 << 20  # bounds the memory of a pass through the mixing


@dataclass(frozen=True)
class Interventions:
    """By the latent's position: the environment whose mechanism it borrows, or the quantile at which it is held."""

    borrowed: dict[int, int]
    held: dict[int, float]

    @classmethod
    def read(cls, record: Record, do: Mapping[Hashable, Hashable] | None) -> Self:
        names, borrowed, held = record.latent_names, dict[int, int](), dict[int, float]()
        if not isinstance(do, Mapping | None):
            raise ValueError(f"do={do!r} is no mapping. Pass {{latent: environment or quantile}}.")
        for name, value in (do or {}).items():
            if name not in names:
                raise ValueError(f"No latent is named {name!r}. In do, pass some of {listing(names)}.")
            j = names.index(name)
            if isinstance(value, Hashable) and value in record.environments:
                borrowed[j] = record.environments.index(value)
                if not record.best_targets[borrowed[j], j]:
                    warnings.warn(
                        f"Experiment {value!r} does not intervene on latent {name!r}, which thus gets its usual "
                        "mechanism. Borrow from an experiment that does, or pass a quantile.",
                        stacklevel=3,
                    )
            elif isinstance(value, Real) and 0 < float(value) < 1:
                held[j] = float(value)
            else:
                raise ValueError(
                    f"do gives latent {name!r} the value {value!r}. A latent has no scale of its own, so pass a "
                    f"quantile between 0 and 1, or one of the environments {listing(record.environments)}."
                )
        return cls(borrowed, held)


def sample(
    record: Record, rows: int, environment: int | None, do: Interventions
) -> tuple[np.ndarray, np.ndarray]:
    """Each row has a graph of its own, drawn from the posterior, with that graph's mixing."""
    model, guide = record.program.model, record.program.guide
    n, d = len(record.all_names), len(record.columns.fitted)
    at_once = VALUES_AT_ONCE // max(d, 16 * n)
    graphs = Categorical(logits=guide.graph_logits).sample((rows,))
    x, z = (torch.empty(rows, size, dtype=torch.float64) for size in (d, n))
    perturbed = Fitted(model, guide).perturbed(rows, environment)
    for index in graphs.unique().tolist() if n else ():
        fitted = Fitted(model, guide, index)
        usual = fitted.draw(QUANTILE_ROWS if do.held else 1, None)
        values = {j: usual[:, j].quantile(share) for j, share in do.held.items()}
        for part in (graphs == index).nonzero()[:, 0].split(at_once):
            z[part] = _latents(
                fitted, len(part), environment, [do.borrowed.get(j, environment) for j in range(n)], values
            )
            if perturbed is not None:
                escaped = part[~perturbed[part]]
                z[escaped] = _latents(
                    fitted, len(escaped), environment, [do.borrowed.get(j) for j in range(n)], values
                )
    mixings = graphs * (
        not any(isinstance(part, Mixing) for part in model.modules())
    )  # which all graphs share
    for index in mixings.unique().tolist():
        for part in (mixings == index).nonzero()[:, 0].split(at_once):
            own = None if perturbed is None else perturbed[part]
            x[part] = Fitted(model, guide, index).measure(z[part], environment, own)[:, :d]
    return x.numpy(), z[:, : record.n].numpy()


def _latents(
    fitted: Fitted, rows: int, environment: int | None, sources: list[int | None], held: dict[int, Tensor]
) -> Tensor:
    """Latent j has its mechanism in the environment ``sources[j]``, unless it is held."""
    cut = [j in held or bool(fitted.targets(source)[j]) for j, source in enumerate(sources)]
    noise = fitted.noise(rows, environment, torch.tensor(cut))
    scms, z = {source: fitted.scm(source) for source in sources}, torch.zeros_like(noise)
    for _ in sources:  # each pass settles one more generation
        each = {source: scm.from_noise(noise, z) for source, scm in scms.items()}
        z = torch.stack([held.get(j, each[source][:, j]).expand(rows) for j, source in enumerate(sources)], 1)
    return z
