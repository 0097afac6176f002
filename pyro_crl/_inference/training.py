"""The loop that every stochastic stage shares: descend until held-out rows stop gaining, then cool down."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .optimiser import Soap
from .rows import Rows

RAMP_STEPS = 20  # over which the learning rate rises, while the optimiser learns the gradients' scale
HELD_SHARE = 0.35  # of a stage, for which the learning rate is held before it falls to zero
BLOW_UP = 1.0  # a tolerance: nats a row by which a copy's held-out loss may rise above its lowest
ROW_LIMIT = 20.0  # a tolerance: nats by which one held-out row may fall short of the median


class Diverged(ArithmeticError):
    """A stage ended on numbers that are not finite."""


@dataclass(frozen=True)
class Curve:
    """The held-out loss of one flow in one stage, at each check."""

    stage: str
    steps: list[int]
    losses: list[float]


@dataclass(frozen=True)
class Stage:
    """How long and how fast to train.

    The rate is held for as long as the last doubling of the steps gained more than ``tolerance`` in the held-out loss.
    """

    name: str
    rate: float
    max_steps: int
    tolerance: float
    progress: bool
    min_steps: int = 0
    check_every: int = 50  # steps
    n_jobs: int | None = 1  # as in ``infer``
    curves: list[Curve] = field(default_factory=list)  # training adds to it

    def named(self, name: str) -> Self:
        return replace(self, name=name)


def train(
    module: nn.Module,
    loss: Callable[[], Tensor],
    held_out_loss: Callable[[], Tensor],
    stage: Stage,
) -> Tensor:
    """Minimise ``loss`` over a module's copies, and return the final held-out loss of each.

    If a copy blows up, all go back to the last sound check and continue at half the rate: a graph must not
    lose because its flow had an accident. A copy that ends worse than it began goes back to its start.
    """
    parameters = [p for p in module.parameters() if p.requires_grad]
    optimiser, rate = Soap(parameters), stage.rate
    check = torch.no_grad()(held_out_loss)
    losses, sound = check(), [p.detach().clone() for p in parameters]
    first = sound
    step, end, lowest, history = 0, stage.max_steps, losses, {0: losses}
    with counted(stage.name, end, "step", stage) as bar:
        while step < end:
            loss().backward()
            optimiser.step(
                rate * min(1, (optimiser.steps + 1) / RAMP_STEPS, (end - step) / ((1 - HELD_SHARE) * end))
            )
            step += 1
            bar.update()
            if step % stage.check_every and step < end:
                continue
            current = check()
            if not (current < lowest + BLOW_UP).all():
                for parameter, value in zip(parameters, sound, strict=True):
                    parameter.data.copy_(value)
                check()  # it may keep statistics of the parameters
                optimiser, rate = Soap(parameters), rate / 2
                continue
            losses, sound = current, [p.detach().clone() for p in parameters]
            history[step] = losses
            lowest = lowest.minimum(losses)
            if (
                HELD_SHARE * stage.min_steps <= step < HELD_SHARE * end
                and _recent_gain(history) < stage.tolerance
            ):
                end = bar.total = int(step / HELD_SHARE)
    if (worse := losses > history[0]).any():
        for parameter, value in zip(parameters, first, strict=True):
            parameter.data[worse] = value[worse]
        losses = history[step] = check()
    if not losses.isfinite().all():
        raise Diverged(f"the loss was not finite after {stage.name}")
    lines = torch.stack(list(history.values()), -1).view(-1, len(history)).tolist()
    stage.curves.extend(Curve(stage.name, list(history), line) for line in lines)
    return losses


def _recent_gain(history: dict[int, Tensor]) -> float:
    """Of the last doubling of the steps. A stage that has not yet beaten its start has gained nothing."""
    losses = torch.stack(list(history.values()))
    return float((losses[: (len(losses) + 1) // 2].amin(0) - losses.amin(0)).mean())


def robust_loss(log_densities: Tensor, rows: Rows, shares: Tensor) -> Tensor:
    """The mean loss a row of each copy, with environments in these shares and no row's loss unbounded."""
    means = [part.mean(-1) for part in rows.by_environment(floored(log_densities, rows))]
    return -(torch.stack(means, -1) * shares).sum(-1)


def floored(log_densities: Tensor, rows: Rows) -> Tensor:
    """Raise (..., N) values that fall far short of their environment's median."""
    parts = rows.by_environment(log_densities)
    return torch.cat([part.maximum(median(part, -1) - ROW_LIMIT) for part in parts], -1)


def announced(name: str, stage: Stage) -> AbstractContextManager[object]:
    """Show the name of a step that has no progress to count."""
    return tqdm(desc=name, bar_format="{desc}", leave=False, disable=not stage.progress)


def counted(name: str, total: int, unit: str, stage: Stage) -> tqdm:
    return tqdm(total=total, desc=name, unit=unit, leave=False, disable=not stage.progress)


def median(values: Tensor, dim: int) -> Tensor:
    """Along a dimension, which is kept. On CUDA, ``Tensor.median`` has no deterministic algorithm for that."""
    return values.sort(dim).values.narrow(dim, (values.shape[dim] - 1) // 2, 1)
