"""Systems that meet the model's assumptions."""

from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from pyro_crl import Simulation, simulate
from pyro_crl._simulation.mixings import MIXINGS

from .program import ROWS, System, mixing


def usual(draw: int, n: int = 2, **changes: Any) -> Simulation:
    """The defaults of ``simulate``, with the two mixings in turn."""
    return simulate(n, mixing=mixing(draw), seed=draw, **changes)


def paper(draw: int, rows: int) -> Simulation:
    """Appendix D of von Kügelgen et al. (2023)."""
    rng = np.random.default_rng([draw, 1])
    weights, means = np.eye(2, k=1) * rng.uniform(-10, 10), rng.choice([-2, 2], 2)
    return simulate(
        rows=rows, weights=weights, noise_scales=1, intervened_means=means, mixing="paper", seed=draw
    )


def genericity(draw: int) -> Simulation:
    """Appendix D with both intervened means at 2. Condition (4.2) fails at a weight of 2, and holds at 3."""
    return usual(draw, weights=[[0, 2 + draw // 2 % 2], [0, 0]], noise_scales=1, intervened_means=2)


def no_edge(draw: int, rows: int = 10_000) -> Simulation:
    """Two independent latents."""
    return usual(draw, rows=rows, weights=[[0, 0], [0, 0]])


def weak_edge(draw: int) -> Simulation:
    """Two latents joined by a weight of ±0.4."""
    return usual(draw, weights=[[0, 0.4 if draw % 4 < 2 else -0.4], [0.0, 0.0]])


def non_gaussian(draw: int) -> Simulation:
    """Two latents whose noise terms are skewed or bimodal."""
    return usual(draw, noise_shape="skewed" if draw % 4 < 2 else "bimodal")


def product(draw: int) -> Simulation:
    """Three latents, of which one is the product of the other two, plus noise."""
    system = System.of(3, draw)
    noise = system.rng.normal(size=(4, ROWS, 3))
    system.weights = np.zeros((3, 3))
    system.weights[:2, 2] = weight = system.rng.choice([-1, 1]) * system.rng.uniform(0.5, 1.5)

    def mechanisms(latents: Tensor) -> Tensor:
        return pad(weight * latents[..., :2].prod(-1, keepdim=True), (2, 0))

    latents = system.latents(mechanisms, noise=noise)
    return system.simulation(system.mix(latents), latents)


def nearly_deterministic(draw: int) -> Simulation:
    """A fork or a chain of three latents, whose mechanisms level off and have almost no noise."""
    rng, targets, graph = np.random.default_rng([draw, 77]), np.eye(4, 3, -1, dtype=bool), np.zeros((3, 3))
    noise = rng.normal(size=(4, ROWS, 3))
    latents = noise + 2 * targets[:, None]
    for parent, child in (0, 1), (draw % 2, 2):
        graph[parent, child], cause = 1, latents[..., parent]
        height, slope = rng.choice([-1, 1]) * rng.uniform(2, 5), rng.uniform(0.5, 2.5) / (3 if parent else 1)
        scale = rng.uniform(0.05, 0.3) * np.tanh(cause)
        effect = height * (np.tanh(slope * cause) + 0.1 * cause) + scale * noise[..., child]
        latents[..., child] = np.where(targets[:, child, None], latents[..., child], effect)
    x = MIXINGS["paper" if draw % 4 < 2 else mixing(draw)](latents, 3, rng)
    return Simulation(dict(enumerate(x)), dict(enumerate(latents)), graph, targets)


def doses(draw: int) -> Simulation:
    """Ten experiments on three latents in twelve columns: eight of different strengths, and two that failed."""
    rng, none = np.random.default_rng([draw, 1]), 3
    hit = [none, *rng.permutation([0, 1, 2, *rng.integers(3, size=5), none, none])]
    means = rng.choice([-1, 1], (11, 3)) * rng.uniform(1.5, 2.5, (11, 3))
    return usual(draw, 3, n_columns=12, targets=np.eye(4, 3, dtype=bool)[hit], intervened_means=means)


def double_targets(draw: int) -> Simulation:
    """Four latents, with an intervention on each and three that hit two at once."""
    rng, singles = np.random.default_rng([draw, 1]), np.eye(4, dtype=bool)
    doubles = singles[rng.choice(list(combinations(range(4), 2)), 3, replace=False)].any(1)
    targets = np.vstack([np.zeros(4, bool), rng.permutation(np.vstack([singles, doubles]))])
    means = rng.choice([-1, 1], targets.shape) * rng.uniform(1.5, 2.5, targets.shape)
    return usual(draw, 4, targets=targets, intervened_means=means)


def paired(draw: int) -> Simulation:
    """Eight latents with curved mechanisms, two interventions on each, and no observational rows."""
    rng, n = np.random.default_rng([draw, 1]), 8
    shuffle = rng.permutation(2 * n)
    targets = np.tile(np.eye(n, dtype=bool), (2, 1))[shuffle]
    means = (np.repeat([-1, 1], n) * rng.uniform(1.5, 2.5, 2 * n))[shuffle, None] * targets
    return usual(draw, n, targets=targets, intervened_means=means, mechanisms="location_scale")


def noisy(draw: int, n_columns: int = 50, **changes: Any) -> Simulation:
    """Five latents, in columns with noise of 30% of their standard deviation."""
    return usual(draw, 5, n_columns=n_columns, rows=5000, measurement_noise=0.3, **changes)


def noisy_weak(draw: int) -> Simulation:
    """The same, with interventions that set a mean of ±1."""
    return noisy(draw, intervened_means=np.random.default_rng([draw, 1]).choice([-1, 1], 5))


def size(draw: int) -> int:
    """Each number of latents meets each mixing."""
    return 2 + draw // 2 % 2


def well_specified(draw: int) -> Simulation:
    """A quarter are noisy, and a quarter have no edge."""
    n, kind = size(draw), draw % 20 // 5
    return usual(
        draw,
        n,
        n_columns=10 if kind == 2 else n,
        measurement_noise=0.3 * (kind == 2),
        weights=np.zeros((n, n)) if kind == 3 else None,
    )


def soft(draw: int) -> Simulation:
    """Soft interventions. In half of the systems they also change the target's weights."""
    rng, n = np.random.default_rng([draw, 2]), size(draw)
    return usual(
        draw,
        n,
        rows=3000,
        interventions="soft",
        intervened_weights=rng.uniform(0, 0.6, n) if draw // 4 % 2 else None,
        intervened_scales=rng.uniform(0.5, 1.5, n),
    )


def split(draw: int) -> list[np.ndarray]:
    """One observational data set, split at random. Some draws have more columns, and some noise too."""
    n, kind = size(draw), draw % 5
    truth = usual(draw, n, n_columns=n if kind < 3 else 10, measurement_noise=0.3 * (kind == 4))
    return np.array_split(truth.envs[0], n + 1)
