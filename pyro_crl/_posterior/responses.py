"""What the latents are to the instruments: which columns respond to each, and how well they measure it."""

import numpy as np
import torch

from .._model.noisy import Noisy
from .._model.program import Model
from .fitted import Fitted

ROWS = 2000


def reference_rows(values: tuple[np.ndarray, ...], observational: int | None) -> np.ndarray:
    """Evenly spaced observational rows; or rows of all environments, if there is none. Wild values are clipped."""
    parts = values if observational is None else [values[observational]]
    step = 1 + sum(map(len, parts)) // ROWS
    x = np.concatenate([x[::step] for x in parts])
    low, high = np.quantile(x, [0.05, 0.95], axis=0)
    margin = np.where(high > low, 2 * (high - low), np.inf)
    return x.clip(low - margin, high + margin)


@torch.no_grad()
def loadings(fitted: Fitted, x: np.ndarray) -> np.ndarray:
    """(d, n): the root mean square change of each column, in its standard deviations, as one latent rises by 1.

    Its sign is that of the median change. A column that does not vary in these rows gets zeros.
    """
    observation, graph = fitted.model._observation, torch.tensor(fitted.index)
    z = fitted.estimate(torch.from_numpy(x))[None]
    columns = []
    for step in torch.eye(z.shape[-1]).to(z) / 2:
        change = (observation.mix(z + step, graph) - observation.mix(z - step, graph))[0]
        typical = change.abs().minimum(change.abs().quantile(0.99, dim=0))  # a flow's inverse has wild tails
        columns.append(typical.square().mean(0).sqrt().copysign(change.median(0).values))
    return torch.stack(columns, 1).numpy() / np.where(np.ptp(x, 0) > 0, x.std(0), np.inf)[:, None]


@torch.no_grad()
def reliabilities(model: Model, x: np.ndarray) -> list[float] | None:
    """The share of each latent's variance that a row reveals, by the fitted model. None without noise."""
    observation, graph = model._observation, model.graphs.new_zeros((), dtype=torch.long)
    if not isinstance(observation, Noisy):
        return None
    guide = observation.reduction.guide(torch.from_numpy(x)[None])
    expected, drawn = (observation.mixing.estimate(code, graph)[0] for code in (guide.mean, guide.sample()))
    return (expected.var(0) / (expected.var(0) + (drawn - expected).var(0))).tolist()
