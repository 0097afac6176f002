"""What a fit is asked for, and what it reports of itself."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .._environments.knowledge import Knowledge
from .._environments.records import Environments
from .._model.mechanisms import Kind
from .effort import Effort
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
    effort: Effort
    n_jobs: int | None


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
    agreement: list[float]  # between restarts, on each latent


@dataclass(frozen=True)
class Result:
    """The outcome of the steps. See :class:`Notes`."""

    program: Program
    layout: Layout
    outliers: Tensor  # a mask of the rows
    settled: bool
    agreement: list[float]
    gain: float
