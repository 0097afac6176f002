"""A structural causal model as a Pyro program, which a study can change in ways that ``simulate`` does not offer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_crl import Simulation, simulate
from pyro_crl._simulation.mixings import MIXINGS

ROWS = 10_000

Mechanisms = Callable[[Tensor], Tensor]  # from (..., n) latents to what their parents add to each


def scm(mechanisms: Mechanisms, means: Tensor, scales: Tensor, cut: Tensor, confounding: Tensor) -> Tensor:
    """The (environments, rows, n) latents.

    The noise terms' ``means`` and ``scales``, and which latents are ``cut`` from their causes, are
    (environments, 1, n). ``confounding`` holds the (n,) effects of one hidden cause.
    """
    n = len(confounding)
    with pyro.plate("environments", len(cut), dim=-2), pyro.plate("rows", ROWS, dim=-1):
        noise = pyro.sample("noise", dist.Normal(0.0, 1.0).expand([n]).to_event())
        confounder = pyro.sample("confounder", dist.Normal(0.0, 1.0).expand([1]).to_event())
        latents = own = means + scales * noise + confounding * confounder * ~cut
        for _ in range(n - 1):  # each pass settles one more generation
            latents = own + mechanisms(latents) * ~cut
        return pyro.deterministic("latents", latents, event_dim=1)


def mixing(draw: int) -> Literal["tanh", "warp"]:
    """Simulated studies take the two families in turn."""
    return "warp" if draw % 2 else "tanh"


@dataclass
class System:
    """The noise terms' (environments, n) ``means`` and ``scales``, and which latents are ``cut`` from parents."""

    weights: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    cut: np.ndarray
    draw: int
    rng: np.random.Generator

    @classmethod
    def of(cls, n: int, draw: int) -> Self:
        """A control and a perfect intervention on each latent, drawn as ``simulate`` does."""
        usual, rng = simulate(n, rows=2, seed=draw), np.random.default_rng([draw, 1])
        means = usual.targets * rng.choice([-1, 1], n) * rng.uniform(1.5, 2.5, n)
        return cls(
            usual.weights, means, np.tile(rng.uniform(0.7, 1.3, n), (n + 1, 1)), usual.targets, draw, rng
        )

    def add_environment(self) -> int:
        """A copy of the control, for the caller to change."""
        self.means, self.scales, self.cut = (
            np.vstack([x, x[0]]) for x in (self.means, self.scales, self.cut)
        )
        return len(self.cut) - 1

    def shift(self) -> float:
        return float(self.rng.choice([-1, 1]) * self.rng.uniform(1.5, 2.5))

    def latents(
        self, mechanisms: Mechanisms | None = None, confounding: np.ndarray | None = None, **sites: np.ndarray
    ) -> np.ndarray:
        """Run :func:`scm`, with linear mechanisms by default.

        Sites that are not given are drawn by NumPy, so that a draw does not depend on the version of torch.
        """
        n, shape, weights = len(self.weights), (len(self.cut), ROWS), torch.tensor(self.weights)
        sites["confounder"] = (
            np.zeros((*shape, 1)) if confounding is None else self.rng.normal(size=(*shape, 1))
        )
        if "noise" not in sites:
            sites["noise"] = self.rng.normal(size=(*shape, n))
        program: Callable[..., Tensor] = pyro.condition(
            scm, {name: torch.tensor(values) for name, values in sites.items()}
        )
        return program(
            mechanisms or (lambda latents: latents @ weights),
            *(torch.tensor(each)[:, None] for each in (self.means, self.scales, self.cut)),
            torch.zeros(n) if confounding is None else torch.tensor(confounding),
        ).numpy()

    def mix(self, latents: np.ndarray) -> np.ndarray:
        return MIXINGS[mixing(self.draw)](latents, latents.shape[-1], self.rng)

    def simulation(self, x: np.ndarray, latents: np.ndarray) -> Simulation:
        targets = (self.cut | (self.means != 0))[: len(x)]
        return Simulation(dict(enumerate(x)), dict(enumerate(latents)), self.weights, targets)
