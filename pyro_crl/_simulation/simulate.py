"""A random system, and its data in several environments."""

from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Literal

import numpy as np
import pandas as pd
import pyro
import torch
from numpy.typing import ArrayLike

from .._isolation import exclusive
from .._model.graphs import is_cyclic
from .._model.program import Model
from .mixings import MIXINGS
from .nonlinear import NOISES, sample_latents
from .readings import as_counts, with_nuisances
from .scenes import ATTRIBUTES, SCENES, render


@dataclass(frozen=True)
class Simulation:
    """Data for :func:`infer`, and the truth behind them.

    Attributes:
        envs: each environment's (rows, d) measurements, or its images.
        latents: each environment's (rows, n) true latents.
        weights: (n, n), where ``[i, j]`` is the weight of i → j.
        targets: (environments, n) booleans.
        perturbed: for each environment, whether it acted on each row.
        batches: for each environment, each row's batch, from 0 up.
        replicates: likewise, each row's replicate. No two environments share one.
    """

    envs: dict[int, np.ndarray]
    latents: dict[int, np.ndarray]
    weights: np.ndarray
    targets: np.ndarray
    perturbed: dict[int, np.ndarray] = field(default_factory=dict)
    batches: dict[int, np.ndarray] = field(default_factory=dict)
    replicates: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def graph(self) -> np.ndarray:
        """(n, n) booleans, where ``[i, j]`` means i → j."""
        return self.weights != 0

    def to_frame(self) -> pd.DataFrame:
        """One long table: ``environment``, ``batch`` and ``replicate`` if there are several, and ``x0``, ``x1``, …."""
        rows = np.concatenate(list(self.envs.values()))
        frame = pd.DataFrame(rows.reshape(len(rows), -1)).add_prefix("x")
        for name, labels in {"replicate": self.replicates, "batch": self.batches}.items():
            if any(each.any() for each in labels.values()):
                frame.insert(0, name, np.concatenate(list(labels.values())))
        frame.insert(0, "environment", np.repeat(list(self.envs), [len(x) for x in self.envs.values()]))
        return frame


def simulate(
    n_latents: int = 2,
    *,
    n_columns: int | None = None,
    rows: int = 10_000,
    weights: ArrayLike | None = None,
    noise_scales: ArrayLike | None = None,
    targets: ArrayLike | None = None,
    intervened_means: ArrayLike | None = None,
    intervened_scales: ArrayLike | None = None,
    mechanisms: Literal["linear", "location_scale"] = "linear",
    noise_shape: Literal["normal", "skewed", "bimodal"] = "normal",
    mixing: Literal["tanh", "warp", "paper", "linear"] = "tanh",
    measurement_noise: float = 0.0,
    interventions: Literal["perfect", "soft"] = "perfect",
    intervened_weights: ArrayLike | None = None,
    escape: float = 0.0,
    depth: float | None = None,
    background: int = 0,
    batches: int = 1,
    replicates: int = 1,
    direct_effects: int = 0,
    missing: float = 0.0,
    scene: Literal["balls", "shape", "photograph"] | None = None,
    seed: int = 0,
) -> Simulation:
    """Draw a system, and its data in several environments.

    An intervention gives its target a new mean and scale. A perfect one also cuts it from its parents.

    Args:
        n_latents: n.
        n_columns: d ≥ n; n by default.
        rows: rows an environment.
        weights: (n, n), ``[i, j]`` for i → j. By default a random DAG with n edges (n − 1 up to n = 3),
            weighted ±U(0.5, 1.5).
        noise_scales: one number or n; U(0.7, 1.3) by default.
        targets: (environments, n) booleans. By default environment 0 is observational, and the others
            intervene on one latent each, in random order.
        intervened_means: one number, n, or (environments, n); ±U(1.5, 2.5) for each latent by default.
        intervened_scales: likewise; ``noise_scales`` by default.
        mechanisms: under ``"location_scale"`` each weight multiplies a random smooth function of the parent,
            and the noise's scale depends on the parents too.
        noise_shape: the shape of every noise term, in targets as well.
        mixing: ``"tanh"`` is three rotations, each followed by a leaky tanh. ``"warp"`` carries the rows
            along a random smooth vector field. ``"paper"`` is the ill-conditioned network of Appendix D
            in von Kügelgen et al. (2023), for n = d = 2. ``"linear"`` is a rotation.
        measurement_noise: the scale of normal noise added to each column, as a share of that column's
            standard deviation over all rows.
        interventions: under ``"soft"`` a target keeps its parents, and its new mean is added to their effect.
        intervened_weights: the factor on that effect, in the shapes of ``intervened_means``; 1 by default.
        escape: the share of each experiment's rows that it leaves alone.
        depth: if given, the columns are negative binomial counts whose logarithms follow the mixing, with about this
            total in a row.
        background: the number of normal factors that add to the columns, and that no experiment targets.
        batches: rows fall at random into so many, each with its own offsets in the columns.
        replicates: if more than 1, each environment has so many of equal size, each with smaller offsets of its own.
        direct_effects: the number of columns that each environment but the first lowers directly.
        missing: the share of values that are NaN.
        scene: in place of a mixing, draw each row as a 48 × 48 × 3 image of bytes, from up to six latents. In
            ``"balls"`` they are the places of up to three balls. In ``"shape"`` they are an ellipse's tilt, size,
            colour and place, and the light behind it. In ``"photograph"`` they pan, zoom, tint, brighten and tilt a
            portrait. ``measurement_noise`` is then each pixel's, as a share of the range from black to white.
        seed: with the same arguments, it gives the same result. The mixing also depends on ``rows`` and
            ``targets``, so take test rows from the same call.

    Example:
        >>> truth = simulate(3, n_columns=10, rows=500)
        >>> len(truth.envs), truth.envs[0].shape, int(truth.graph.sum())
        (4, (500, 10), 2)
    """
    n, d = n_latents, n_latents if n_columns is None else n_columns
    if not all(isinstance(size, Integral) for size in (n, d, rows)) or not 1 <= n <= d or rows < 1:
        raise ValueError(
            f"Got {n} latents, {d} columns and {rows} rows. Pass positive integers, with n_latents ≤ n_columns."
        )
    if mixing not in MIXINGS or (mixing == "paper" and (n, d) != (2, 2)):
        raise ValueError(
            f"mixing={mixing!r} is not available. Pass 'tanh', 'warp', 'linear' or, for n = d = 2, 'paper'."
        )
    if mechanisms not in ("linear", "location_scale"):
        raise ValueError(f"mechanisms={mechanisms!r} can't be simulated. Pass 'linear' or 'location_scale'.")
    if noise_shape not in NOISES:
        raise ValueError(f"noise_shape={noise_shape!r} is unknown. Pass 'normal', 'skewed' or 'bimodal'.")
    if not isinstance(measurement_noise, Real) or not 0 <= measurement_noise < np.inf:
        raise ValueError(f"measurement_noise={measurement_noise!r} can't be used. Pass a number from 0 up.")
    if interventions not in ("perfect", "soft") or (
        interventions == "perfect" and intervened_weights is not None
    ):
        raise ValueError(
            f"interventions={interventions!r} can't be used. Pass 'perfect' or 'soft'; intervened_weights needs 'soft'."
        )
    for name, share in {"escape": escape, "missing": missing}.items():
        if not isinstance(share, Real) or not 0 <= share < 1:
            raise ValueError(
                f"{name}={share!r} can't be used. Pass a share from 0 up to, but not including, 1."
            )
    for name, count, least in (
        ("background", background, 0),
        ("batches", batches, 1),
        ("replicates", replicates, 1),
        ("direct_effects", direct_effects, 0),
    ):
        if not isinstance(count, Integral) or not least <= count <= (
            d if name == "direct_effects" else np.inf
        ):
            raise ValueError(
                f"{name}={count!r} can't be used. Pass a whole number from {least} up, within the columns."
            )
    if depth is not None and (not isinstance(depth, Real) or not 0 < depth < 1e12):
        raise ValueError(
            f"depth={depth!r} can't be used. Pass a positive number, or None for continuous columns."
        )
    of_columns = (
        n_columns or depth or background or direct_effects or missing or batches > 1 or replicates > 1
    )
    if scene is not None and (scene not in tuple(SCENES) or n > ATTRIBUTES or of_columns):
        raise ValueError(
            f"scene={scene!r} can't be drawn. Pass 'balls', 'shape' or 'photograph', with at most {ATTRIBUTES} "
            "latents, and without n_columns, depth, background, batches, replicates, direct_effects or missing."
        )
    rng, screen = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    matrix = _random_weights(n, rng) if weights is None else np.array(weights, dtype=float)
    if matrix.shape != (n, n) or not np.isfinite(matrix).all():
        raise ValueError(f"weights must be ({n}, {n}) finite numbers. Pass the n_latents that they are for.")
    if is_cyclic(matrix != 0):
        raise ValueError("weights has a cycle. Pass those of an acyclic graph.")
    scales = _numbers("noise_scales", noise_scales, rng.uniform(0.7, 1.3, n), (n,))
    usual_means = rng.choice([-1, 1], n) * rng.uniform(1.5, 2.5, n)
    one_each = np.vstack([np.zeros(n, bool), rng.permutation(np.eye(n, dtype=bool))])
    masks = one_each if targets is None else np.asarray(targets).astype(bool)
    if masks.shape[1:] != (n,) or not len(masks):
        raise ValueError(f"targets has shape {masks.shape}. Pass (environments, {n}) booleans.")
    means = _numbers("intervened_means", intervened_means, usual_means, masks.shape)
    spreads = _numbers("intervened_scales", intervened_scales, scales, masks.shape)
    if (scales <= 0).any() or (spreads <= 0).any():
        raise ValueError("noise_scales or intervened_scales has a value of 0 or less. Pass positive scales.")

    kept = _numbers(
        "intervened_weights", intervened_weights, np.full(n, float(interventions == "soft")), masks.shape
    )
    reached, batch = (
        screen.random((len(masks), rows)) >= escape,
        screen.integers(batches, size=(len(masks), rows)),
    )

    if (mechanisms, noise_shape, interventions, escape) == ("linear", "normal", "perfect", 0):
        latents = _from_model(matrix, scales, masks, means, spreads, rows, int(rng.integers(1 << 62)))
    else:
        terms = NOISES[noise_shape](rng, (len(masks), rows, n))
        latents = sample_latents(
            matrix, scales, masks, means, spreads, terms, mechanisms != "linear", rng, kept, reached
        )
    places = np.arange(len(masks))[:, None]
    experiments, replicate = (
        places > 0,
        (places * replicates + np.arange(rows) % replicates) * (replicates > 1),
    )
    if scene is None:
        x = MIXINGS[mixing](latents, d, rng)
        x = x + measurement_noise * x.std((0, 1)) * rng.normal(size=x.shape)
        x = with_nuisances(x, background, batch, replicate, direct_effects, reached & experiments, screen)
        x = x if depth is None else as_counts(x, depth, screen)
        x[screen.random(x.shape) < missing] = np.nan
    else:
        with exclusive(0):
            x = render(scene, latents, measurement_noise, rng)
    perturbed = reached & (masks.any(1, keepdims=True) | (experiments & bool(direct_effects)))
    tables = (dict(enumerate(each)) for each in (x, latents, perturbed, batch, replicate))
    return Simulation(next(tables), next(tables), matrix, masks, *tables)


def _from_model(
    weights: np.ndarray,
    scales: np.ndarray,
    targets: np.ndarray,
    means: np.ndarray,
    spreads: np.ndarray,
    rows: int,
    seed: int,
) -> np.ndarray:
    """Linear Gaussian latents, from the Pyro program that ``infer`` fits."""
    sites = {
        "coefficients": np.column_stack([weights.T, np.zeros(len(weights))]),
        "precision": scales**-2,
        "intervened_precision": spreads[:, None] ** -2,
        "intervened_mean": means[:, None],
    }
    with exclusive(seed):
        model = Model(len(weights), graphs=[weights != 0], targets=targets, mixing="identity").double()
        return pyro.condition(model, {name: torch.tensor(v) for name, v in sites.items()})(rows=rows).numpy()


def _numbers(name: str, given: ArrayLike | None, default: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    values = default if given is None else np.asarray(given, dtype=float)
    if values.shape not in ((), shape[-1:], shape) or not np.isfinite(values).all():
        raise ValueError(
            f"{name}={given!r} does not fit. Pass one finite number, or an array of shape {shape}."
        )
    return np.broadcast_to(values, shape)


def _random_weights(n: int, rng: np.random.Generator) -> np.ndarray:
    count = n if n > 3 else n - 1
    causes, effects = rng.permutation(n)[rng.choice(np.triu_indices(n, 1), count, replace=False, axis=1)]
    weights = np.zeros((n, n))
    weights[causes, effects] = rng.choice([-1, 1], count) * rng.uniform(0.5, 1.5, count)
    return weights
