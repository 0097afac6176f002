"""What the latents are to the instruments: which columns respond to each, and how well they measure it."""

import numpy as np
import torch
from torch import Tensor

from .._environments.records import Environments
from .._model.noisy import Noisy
from .._model.program import Model
from .._model.screen import Screen
from .fitted import Fitted

ROWS, LEAST_ROWS, VALUES = 2000, 100, 1 << 22


def reference_rows(fitted: Fitted, data: Environments) -> Tensor:
    """Evenly spaced observational rows; or rows of all environments, if there is none. Wild values are clipped."""
    places, d = data.controls or range(len(data.names)), len(data.columns.fitted)
    step = 1 + sum(len(data.values[e]) for e in places) // min(ROWS, max(LEAST_ROWS, VALUES // d))
    x = torch.cat([fitted.prepared(*data.measured(e)[::step], e) for e in places])
    low, high = x.nanquantile(x.new_tensor([0.05, 0.95]), 0)
    margin = torch.where(high > low, 2 * (high - low), torch.inf)
    return x if data.columns.counts else x.clamp((low - margin).nan_to_num(), (high + margin).nan_to_num())


@torch.no_grad()
def loadings(fitted: Fitted, x: Tensor) -> np.ndarray:
    """(d, n): the root mean square change of each column, in its standard deviations, as one latent rises by 1.

    Its sign is that of the median change. A column that does not vary in these rows gets zeros.
    """
    observation, graph = fitted.model._observation, torch.tensor(fitted.index)
    z = fitted.estimate(x)[None]
    x, changes = x[:, : observation.n_columns], z.new_zeros(observation.n_columns, z.shape[-1])
    for j, step in enumerate(torch.eye(z.shape[-1]).to(z) / 2):
        change = (observation.mix(z + step, graph) - observation.mix(z - step, graph))[0]
        typical = change.abs().minimum(change.abs().quantile(0.99, dim=0))  # a flow's inverse has wild tails
        changes[:, j] = typical.square().mean(0).sqrt().copysign(change.median(0).values)
    varies = x.nan_to_num(-torch.inf).amax(0) > x.nan_to_num(torch.inf).amin(0)
    return (changes / (x - x.nanmean(0)).square().nanmean(0).sqrt().where(varies, torch.inf)[:, None]).numpy()


@torch.no_grad()
def reliabilities(model: Model, x: Tensor) -> list[float] | None:
    """The share of each latent's variance that a row reveals, by the fitted model. None without noise."""
    observation, graph = model._observation, model.graphs.new_zeros((), dtype=torch.long)
    if not isinstance(observation, Noisy | Screen):
        return None
    if not model.graphs.numel():
        return []
    guide = observation.reduction.guide(x[None])
    expected, drawn = (observation.mixing.estimate(code, graph)[0] for code in (guide.mean, guide.sample()))
    return (expected.var(0) / (expected.var(0) + (drawn - expected).var(0))).tolist()
