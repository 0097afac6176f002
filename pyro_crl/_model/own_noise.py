"""A user's law of the readings, in the place of the library's."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .instruments import Readings
from .noisy import Variational

DRAWS = (
    64  # that estimate a reading's Fisher information; a budget. They give it to a fifth, and worse in a tail
)
CRITICAL_Z = 6.0  # standard errors by which a mean score may miss 0; high, as each column is tested


class Noise(ABC):
    """A law of the readings of your own. Pass an instance as ``noise=``.

    The library fits each column's signal, a smooth function of the latents that may take any real value, and the scale
    of its noise. You say how a reading follows from those two. Given them, readings are independent.

    All tensors are float64, in the units of your data, and of one shape: (..., columns), with the columns in the order
    of the fit. No value is NaN.

    Example:
        >>> class Laplace(Noise):
        ...     def log_prob(self, x, signal, scale):
        ...         return torch.distributions.Laplace(signal, scale).log_prob(x)
        ...     def sample(self, signal, scale):
        ...         return torch.distributions.Laplace(signal, scale).sample()
        >>> Laplace().log_prob(torch.ones(2), torch.zeros(2), torch.full((2,), 0.5))
        tensor([-2., -2.])
    """

    @abstractmethod
    def log_prob(self, x: Tensor, signal: Tensor, scale: Tensor) -> Tensor:
        """Each reading's log-density, or its log-probability if that value has a mass of its own.

        It must be differentiable in ``signal`` and ``scale``, and finite however far ``x`` lies from the signal.
        """

    @abstractmethod
    def sample(self, signal: Tensor, scale: Tensor) -> Tensor:
        """Draw a reading of each signal from that law, with torch's generator."""


class OwnReadings(Readings):
    """With the signal, the scale and the clamps of the library's readings, in the user's units."""

    def __init__(self, law: Noise, usual: Readings) -> None:
        super().__init__(usual.signal, usual.scale, usual.tails, usual.shared, usual.clamps)
        self.law = law

    def log_prob(self, value: Tensor) -> Tensor:
        free = self.clamps.isnan() & ~value.isnan()
        free, signal, scale = torch.broadcast_tensors(free, self.signal, self.scale)
        possible = value.where(free, self.law.sample(signal.detach(), scale.detach()))
        return (self.law.log_prob(possible, signal, scale) * free).sum(-1)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        value = self.law.sample(self.signal.expand(shape), self.scale.expand(shape))
        return torch.where(self.clamps.isnan(), value, self.clamps)


class OwnVariational(Variational):
    """The instruments, with a user's law of their readings. The columns share no noise."""

    even = False

    def __init__(self, n_environments: int, d: int, n: int, law: Noise) -> None:
        super().__init__(n_environments, d, n)
        self.instruments.shared.data.zero_()
        self.law = law

    def readings_of(self, signal: Tensor, environments: Tensor | slice = slice(None)) -> OwnReadings:
        return OwnReadings(self.law, super().readings_of(signal, environments))

    def log_likelihood(self, x: Tensor, signal: Tensor) -> Tensor:
        return self.readings_of(signal).log_prob(x).to(signal)

    def residuals(self, x: Tensor, signal: Tensor) -> Tensor:
        """The score in the signal, times the variance of the noise. For a normal law that is x less the signal."""
        usual = self.readings_of(signal)
        possible = x.where(~x.isnan(), self.law.sample(usual.signal, usual.scale))
        scores = _scores(self.law, possible, usual.signal, usual.scale)[0] * ~x.isnan()
        return scores * usual.scale.square() / self.scale

    def efficiency(self, signal: Tensor, x: Tensor) -> Tensor:
        usual, total = self.readings_of(signal), torch.zeros_like(signal)
        for _ in range(DRAWS):
            drawn = self.law.sample(usual.signal, usual.scale)
            total += _scores(self.law, drawn, usual.signal, usual.scale)[0].square()
        return total / DRAWS * usual.scale.square()


@torch.enable_grad()
def _scores(law: Noise, x: Tensor, signal: Tensor, scale: Tensor) -> Tensor:
    """The slopes of each log-density in its signal and in its scale, stacked."""
    both = torch.stack([signal, scale]).detach().requires_grad_()
    return torch.autograd.grad(law.log_prob(x, *both).sum(), both)[0]


def check(law: Noise, x: Tensor, limits: Tensor, columns: Sequence[Hashable]) -> None:
    """Try a user's law on some (rows, d) values, with signals as spread as those, and little noise or much.

    ``limits`` has the (2, d) values at which the rows heap up.
    """
    name, mean = type(law).__name__, x.nanmean(0).nan_to_num()
    spread = (x - mean).square().nanmean(0).sqrt().nan_to_num()
    spread = spread.where(spread > 0, 1)
    signal = mean + spread * x.new_empty(2, *x.shape).normal_()
    scale = (x.new_tensor([0.1, 1.0])[:, None, None] * spread).expand_as(signal)
    try:
        drawn = law.sample(signal, scale)
        given = x.where(~x.isnan(), drawn)
        log_probs = law.log_prob(given, signal, scale)
        if {drawn.shape, log_probs.shape} != {signal.shape}:
            raise ValueError(f"it gave the shapes {tuple(drawn.shape)} and {tuple(log_probs.shape)}")
        scores, own = _scores(law, given, signal, scale), _scores(law, drawn, signal, scale)
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"{name} failed on tensors of shape {tuple(signal.shape)} ({error}). Its sample() and log_prob() must "
            "each return a tensor of that shape, and log_prob() must be differentiable in the signal. The last "
            f"dimension has the {len(columns)} fitted columns, from {columns[0]!r} to {columns[-1]!r}."
        ) from error
    if len(faults := (~(log_probs + scores.sum(0)).isfinite()).nonzero()):
        at = tuple(faults[0])
        raise ValueError(
            f"{name}.log_prob or its gradient is not finite for the value {given[at]:g} of column {columns[at[-1]]!r}, "
            f"with a signal of {signal[at]:g} and a scale of {scale[at]:g}. Work in logarithms, as with "
            "torch.special.log_ndtr, and keep both branches of a torch.where finite."
        )
    # Under its own law a score has mean 0, on either side of the column's mean.
    own = own * scale * torch.stack([signal < mean, signal >= mean])[:, None]
    if len(faults := (own.sum(-2).abs() > CRITICAL_Z * own.norm(dim=-2).clamp(min=1)).nonzero()):
        raise ValueError(
            f"In column {columns[faults[0, -1]]!r}, {name}.sample does not draw from the law of {name}.log_prob. Make "
            "the two agree, and give log_prob all of its terms that depend on the signal or the scale."
        )
    at_limits = limits.where(limits.isfinite(), mean)[:, None].expand_as(signal)
    if len(faults := (limits.isfinite() & (law.sample(at_limits, scale) != at_limits).all(1)).nonzero()):
        side, column = faults[0].tolist()
        raise ValueError(
            f"Column {columns[column]!r} often reads exactly {limits[side, column].item()!r}, which {name} "
            "never draws. Give that value a probability of its own, and keep it in float64; or leave out noise=."
        )


def absent(name: str) -> Noise:
    """What stands for a user's law, in a file that was loaded without it."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError(f"This needs the fit's law of the readings. Use load(path, noise={name}(...)).")

    law: Noise = type(name, (Noise,), {"log_prob": refuse, "sample": refuse})()
    return law
