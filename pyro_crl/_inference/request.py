"""What a fit is asked for, and what it reports of itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .._environments.knowledge import Knowledge
from .._environments.records import Environments
from .._model.interventions import Interventions
from .._model.mechanisms import Kind
from .._model.own_noise import Noise
from .._model.priors import GraphPrior
from .._model.program import Model
from .effort import Effort
from .initialise.heaps import Clipping
from .layout import Layout
from .program import Program


@dataclass(frozen=True)
class Request:
    """The checked arguments of ``infer``. ``room`` is the most latents that the data leave room for."""

    data: Environments
    knowledge: Knowledge
    room: int
    mechanisms: Kind | Literal["auto"]
    noise: bool | Literal["auto"]
    own_noise: Noise | None  # with it, ``noise`` is True
    interventions: Interventions
    model: type[Model]
    effort: Effort
    n_jobs: int | None
    on_targets: Callable[[Layout, Tensor], None]  # is told the (E, T) probabilities, as soon as there are any
    # If the columns are a network's codes, one for each latent: a mask of the joined rows that it was not trained on.
    unseen: Tensor | None = None
    clipping: Clipping | None = None  # outside a screen, once the rows are cleaned

    def layout(self, n: int, device: torch.device) -> Layout:
        """Under soft interventions it is of the graph of changes, of which the user's prior says nothing."""
        knowledge = self.knowledge if self.interventions.cuts else replace(self.knowledge, edge_prior=None)
        return Layout.of(knowledge, n, self.data.observational, device, self.model)

    def graph_prior(self, layout: Layout) -> GraphPrior:
        """Of the causal graph, with the latents in a layout's order."""
        return GraphPrior.of(layout.n, self.knowledge.edge_prior, self.model.edge_prior).renamed(
            np.array(layout.labels)
        )


@dataclass(frozen=True)
class Notes:
    """What a user should know of how the fit went, as plain values."""

    temperature: float  # of the evidence, in a file of format 1; otherwise 1
    rows_left_out: int
    unexplained: list[float]  # the share of each column's variance that n coordinates miss; empty under noise
    settled: bool  # whether the most probable graph and targets are those that were fitted, or much like them
    runner_up: int | None  # the next most likely n, if it is close
    gain: float | None  # over linear mechanisms, in nats a row; None if the kind was given
    noise_was_given: bool
    agreement: list[float]  # between chains, on each latent


@dataclass(frozen=True)
class Result:
    """The outcome of the steps. See :class:`Notes`."""

    program: Program
    layout: Layout
    outliers: Tensor  # a mask of the rows
    perturbed: Tensor  # each row's probability
    settled: bool
    agreement: list[float]
    gain: float
