"""What the latents are to the instruments: which columns respond to each, and how well they measure it."""

import numpy as np
import torch
from torch import Tensor

from .._environments.records import Environments
from .._model.noisy import Noisy
from .._model.program import Model
from .._model.screen import Screen
from .fitted import Fitted
from .shifts import Shifts

ROWS, LEAST_ROWS, VALUES = 2000, 100, 1 << 22  # budgets
SMALL_SHIFT = 0.25  # of a latent, at which its experiments' effects and the mixing's slope count alike
WINSORISED = 0.005  # the share of the changes at each end, as a flow's inverse has wild tails


def reference_rows(fitted: Fitted, data: Environments) -> Tensor:
    """Evenly spaced observational rows; or rows of all environments, if there is none. Wild values are clipped."""
    places, d = data.controls or range(len(data.names)), len(data.columns.fitted)
    step = 1 + sum(len(data.values[e]) for e in places) // min(ROWS, max(LEAST_ROWS, VALUES // d))
    x = torch.cat([fitted.prepared(*data.measured(e)[::step], e) for e in places])
    low, high = x.nanquantile(x.new_tensor([0.05, 0.95]), 0)
    margin = torch.where(high > low, 2 * (high - low), torch.inf)
    return x if data.columns.counts else x.clamp((low - margin).nan_to_num(), (high + margin).nan_to_num())


@torch.no_grad()
def loadings(
    fitted: Fitted,
    x: Tensor,
    latents: list[np.ndarray],
    perturbed: tuple[Tensor, ...],
    effects: np.ndarray,
    shifts: Shifts,
) -> np.ndarray:
    """(d, n): the slopes of the plane that takes each experiment's shift of the latents to its (E, d) effects.

    They are in units of ``shifts.spreads``. In directions in which no experiment moves a mean, they are the mixing's
    slopes at the reference rows ``x``.
    """
    slopes = mixing_slopes(fitted, x, latents, perturbed) / shifts.spreads[:, None]
    targets, observation = fitted.model.targets[:, 0].double().numpy(), fitted.model._observation
    if isinstance(observation, Screen) and shifts.counts:
        effects = (2.0**effects - 1) * shifts.levels / shifts.spreads
        slopes *= float(
            (x[:, -1] - observation.reduction.examples[:, -1].mean()).exp().mean()
        )  # to the control's sizes
    moved = np.stack([z.mean(0) for z in latents]) - fitted.estimate(x).mean(0).numpy()
    weighted = moved * (targets / targets.sum(0).clip(min=1)).sum(1, keepdims=True)
    gram = weighted.T @ moved + SMALL_SHIFT**2 * np.eye(moved.shape[1])
    return np.asarray(slopes + np.linalg.solve(gram, weighted.T @ (effects - moved @ slopes.T)).T)


@torch.no_grad()
def mixing_slopes(
    fitted: Fitted, x: Tensor, latents: list[np.ndarray], perturbed: tuple[Tensor, ...]
) -> np.ndarray:
    """(d, n): the slope of each column, in its own units, on one latent, from the reference rows ``x``.

    Each reference row is paired with a perturbed row of that latent's experiments, or else with another reference row.
    The two swap that latent alone, and the slope is that of least squares over those changes.
    """
    observation, graph = fitted.model._observation, torch.tensor(fitted.index)
    usual, targets = fitted.estimate(x), fitted.model.targets[:, 0]
    slopes = x.new_zeros(observation.n_columns, usual.shape[1])
    for j, own in enumerate(targets.T):
        places = own.nonzero()[:, 0].tolist()
        rows = torch.cat([torch.from_numpy(latents[e]) for e in places] or [usual])
        weights = torch.cat([perturbed[e] for e in places] or [torch.ones(len(usual))])
        before = torch.cat([usual, rows[torch.multinomial(weights + 1e-9, len(usual), replacement=True)]])
        after = before.clone()
        after[:, j] = before[:, j].roll(len(usual))
        steps, (start, end) = (
            (after - before)[:, j],
            (observation.mix(z[None], graph)[0] for z in (before, after)),
        )
        products = (end - start).nan_to_num() * steps[:, None]
        products = products.clamp(*products.quantile(products.new_tensor([WINSORISED, 1 - WINSORISED]), 0))
        slopes[:, j] = products.sum(0) / steps.square().sum()
    return slopes.nan_to_num().numpy()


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
