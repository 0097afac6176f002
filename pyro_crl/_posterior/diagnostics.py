"""Measuring how far the rows are from the assumptions, under the most probable graph and targets.

Each statistic of the rows is compared with its value on rows simulated from the fit, whose latents under noise
are estimated in the same way. What chance could give is then taken off, so a size is a lower bound.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.stats import chi2, ks_2samp
from torch import Tensor

from .._inference.rows import Rows
from .._model.graphs import paths
from .._model.noisy import Noisy
from .._model.screen import Screen
from .departures import departures
from .fitted import Fitted

ROWS = 20_000  # a budget: of an environment, real and simulated
VALUES = 1 << 22  # likewise, if there are very many columns
ENERGY_ROWS = 1000  # a budget, as the energy distance is quadratic in the rows
LEAST_ROWS, LEAST_SIMULATED = 10, 200  # under which moments say next to nothing
CRITICAL_Z = 4.0  # standard errors of the energy distance that are put down to chance
CLIP = 8.0  # standard deviations, so that no lone row decides a distance
SIGNIFICANCE = 0.01  # over all of a fit's environments and latents
# A threshold on the slope of the log-ratio in (4.1), for each standard deviation of the noise.
FLAT_SLOPE = 0.1
DIFFERENCE_STEP = 0.1  # over which that slope is taken


@dataclass(frozen=True)
class Diagnostics:
    """Sizes are in standard deviations, or as correlations, unless stated.

    Attributes:
        misfit: (E,), the shift that would put as much energy distance between held-out and simulated rows.
        variation: (E, n), how a latent's noise term differs from the other environments', where it is no target.
        dependence: (E, n), of a target on the latents that don't descend from it.
        contrast: (E, n), the divergence of a target's law from its usual mechanism, in nats a row.
        flat: (E, n), the share of observational rows on which the ratio of those two hardly varies with the target.
        genericity: the Kolmogorov distance between the two laws that (4.2) compares; None where it does not apply.
    """

    misfit: list[float]
    variation: list[list[float]]
    dependence: list[list[float]]
    contrast: list[list[float]]
    flat: list[list[float]]
    genericity: float | None

    @classmethod
    def of(cls, fitted: Fitted, rows: Rows) -> Self:
        """An environment with too few of these rows is not checked, and gets zeros."""
        most = max(LEAST_SIMULATED, VALUES // rows.values.shape[1])
        counts, n = (
            (2 * rows.sizes.cpu()).clamp(min=ENERGY_ROWS).clamp(max=min(most, ROWS)),
            len(fitted.graph),
        )
        others = torch.as_tensor(~paths(fitted.graph.numpy()).T & ~np.eye(n, dtype=bool))
        checked, shape = rows.sizes.cpu() >= LEAST_ROWS, (len(rows.sizes), n)
        misfit, contrast, flat = [0.0] * shape[0], np.zeros(shape), np.zeros(shape)
        excess = torch.zeros(*shape, 4 + 2 * n, dtype=torch.float64)
        for e in checked.nonzero()[:, 0].tolist():
            own, count = rows[rows.environment == e], int(counts[e])
            values = own.values.cpu().double()
            simulated = _View.simulated(fitted, count, e, values)
            misfit[e] = _misfit(_View.of(fitted, values[own.held_out.cpu()][:ENERGY_ROWS], e), simulated)
            if n:
                real = _View.of(fitted, values[torch.randperm(len(values))[:count]], e)
                excess[e] = real.departures(others) - simulated.departures(others)
                contrast[e], flat[e] = _contrast(fitted, e)
        sizes = _sizes(excess, rows.sizes.cpu().minimum(counts) * checked, counts, fitted, others)
        return cls(misfit, *sizes, contrast.tolist(), flat.tolist(), _genericity(fitted))


@dataclass(frozen=True)
class _View:
    """Rows, with their latents and their noise terms in one environment."""

    x: Tensor
    latents: Tensor
    noise: Tensor

    @classmethod
    def of(cls, fitted: Fitted, x: Tensor, environment: int, latents: Tensor | None = None) -> Self:
        z = fitted.estimate(x, environment) if latents is None else latents
        noise = fitted.scm(environment).to_noise(z, z)[0]
        finite = ~x.isinf().any(1) & noise.isfinite().all(1)  # one such row would hide every violation
        return cls(x[finite, : fitted.model._observation.n_columns], z[finite], noise[finite])

    @classmethod
    def simulated(cls, fitted: Fitted, rows: int, environment: int, real: Tensor) -> Self:
        """With the gaps, the covariates and the sizes of the real rows.

        Without noise the latents are kept, as an autoencoder need not return a code that no real row has.
        """
        perturbed, noisy = (
            fitted.perturbed(rows, environment),
            isinstance(fitted.model._observation, Noisy | Screen),
        )
        z, like = fitted.draw(rows, environment, perturbed), real[torch.arange(rows) % len(real)]
        if noisy:
            x = fitted.measure(z, environment, perturbed, like)
        else:  # only the first rows' columns are looked at, and a flow is slow to invert
            x = fitted.measure(z[:ENERGY_ROWS], environment)[torch.arange(rows) % ENERGY_ROWS]
        return cls.of(fitted, x.masked_fill(like.isnan(), torch.nan), environment, None if noisy else z)

    def departures(self, others: Tensor) -> Tensor:
        return torch.cat(departures(self.noise, self.latents, others), 1)


def _misfit(real: _View, simulated: _View) -> float:
    """The noise terms show the most. The columns also show what the latents leave out."""
    pairs = (real.noise, simulated.noise), (real.x, simulated.x)
    relative = max(_relative_energy(a[:ENERGY_ROWS], b[:ENERGY_ROWS]) for a, b in pairs if a.numel())
    return (2 * max(real.noise.shape[1], 1) * max(relative, 0)) ** 0.5


def _relative_energy(real: Tensor, simulated: Tensor) -> float:
    """The energy distance beyond chance, over the mean distance. A shift δ of n normals gives about δ² / 2n."""
    low, middle, high = simulated.nanquantile(simulated.new_tensor([0.16, 0.5, 0.84]), dim=0)
    scale = torch.where(high > low, (high - low) / 2, torch.inf)
    a, b = (((x - middle) / scale).nan_to_num().clamp(-CLIP, CLIP) for x in (real, simulated))
    within = torch.cdist(b, b)
    energy = 2 * torch.cdist(a, b).mean() - sum(
        d.sum() / (len(d) ** 2 - len(d)) for d in (torch.cdist(a, a), within)
    )
    centred = within - within.mean(0) - within.mean(1, keepdim=True) + within.mean()
    error = (2 * centred.square().mean()).sqrt() * (1 / len(a) + 1 / len(b))
    return ((energy - CRITICAL_Z * error) / within.mean().clamp(min=1e-9)).item()


def _sizes(
    excess: Tensor, rows: Tensor, simulated: Tensor, fitted: Fitted, others: Tensor
) -> tuple[list[list[float]], list[list[float]]]:
    """The variation and the dependence, from each environment's (E, n, statistics) excess over simulated rows."""
    targets, variance = fitted.model.targets[:, 0], (1 / rows + 1 / simulated)[:, None]
    weights = (~targets / variance)[..., None]
    usual = (weights * excess).sum(0) / weights.sum(0).clamp(min=1)

    def size(statistics: Tensor, freedom: Tensor) -> Tensor:
        chance = torch.as_tensor(
            chi2.isf(SIGNIFICANCE / max(int(targets[rows > 0].numel()), 1), freedom.clamp(min=1).numpy())
        )
        return (statistics.square().sum(-1) - chance * variance).clamp(min=0).sqrt()

    n = len(others)
    variation = size((excess - usual)[..., [0, 1, *range(4, 4 + 2 * n)]], 2 + 2 * others.sum(0))
    # One multiple correlation is the target's, and the other its square's. Simulated rows can have the opposite sign.
    dependence = torch.maximum(*(size(part, others.sum(0)) for part in excess[..., 4:].chunk(2, -1))).clamp(
        max=1
    )
    return (variation * ~targets).tolist(), (dependence * targets).tolist()


def _contrast(fitted: Fitted, environment: int) -> tuple[list[float], list[float]]:
    changed, usual, targets = fitted.scm(environment), fitted.scm(None), fitted.targets(environment)
    z = fitted.draw(ROWS // 4, environment)
    divergence = (changed.terms(z, z) - usual.terms(z, z)).mean(0)
    noise = torch.randn_like(z)
    z = usual.solve(noise)
    above, below = (usual.from_noise(noise + step, z) for step in (DIFFERENCE_STEP / 2, -DIFFERENCE_STEP / 2))
    high, low = (changed.terms(v, z) - usual.terms(v, z) for v in (above, below))
    flat = ((high - low).abs() < FLAT_SLOPE * DIFFERENCE_STEP) & targets
    return (divergence * targets).tolist(), flat.double().mean(0).tolist()


def _genericity(fitted: Fitted) -> float | None:
    """For two latents and an edge. One pair of experiments that meets (4.2) is enough."""
    if fitted.graph.shape != (2, 2) or not fitted.graph.any():
        return None
    targets, effect, usual = (
        fitted.model.targets[:, 0],
        int(fitted.graph.any(0).int().argmax()),
        fitted.scm(None),
    )
    on_cause, on_effect = (
        (targets[:, j] & ~targets[:, 1 - j]).nonzero()[:, 0].tolist() for j in (1 - effect, effect)
    )
    control, moved = fitted.draw(ROWS, None), [fitted.draw(ROWS, e) for e in on_cause]
    distances = []
    for changed in map(fitted.scm, on_effect):
        first, *rest = (
            (changed.terms(z, z) - usual.terms(z, z))[:, effect].numpy() for z in (control, *moved)
        )
        distances += [float(ks_2samp(first, ratios, method="asymp").statistic) for ratios in rest]
    return max(distances, default=None)
