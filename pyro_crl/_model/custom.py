"""A user's :class:`Mechanism` as a family of mechanisms.

The latents are rescaled once fitted, and a user's formula can't be. So the site ``units`` holds the log-scale and the
shift that take each latent's parents back to what its law was fitted to. It is not trained.
"""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .mechanisms import Mechanism
from .pointwise import LOG_SCALE_LIMIT, Pointwise
from .scm import SCM

PREFIX = "own_"  # of the sites of the user's weights


class CustomSCM(SCM):
    """Weights are (..., 1, n, a, b), where the 1 broadcasts over rows."""

    def __init__(self, family: "Custom", weights: dict[str, Tensor], graph: Tensor, targeted: Tensor) -> None:
        self.mechanism, self.weights, self.targeted = family.mechanism, weights, targeted
        self.reads = graph.mT & ~targeted[..., None]
        self.own = {
            name: (w := weights[PREFIX + name]).reshape(*w.shape[:-2], *shape)
            for name, shape in family.own.items()
        }
        shapes = weights["direct"].shape[:-3], weights["intervened"].shape[:-2], self.reads.shape[:-2]
        super().__init__(torch.broadcast_shapes(*shapes), weights["intervened"][..., 0])

    def _law(self, latents: Tensor) -> tuple[Tensor, Tensor, Distribution]:
        """Each latent's location and log-scale, and the law of what is left."""
        parents, direct, target = latents[..., None, :], self.weights["direct"], self.weights["intervened"]
        linear = (direct[..., 0, :-1] * self.reads * parents).sum(-1) + direct[..., 0, -1]
        log_scale = torch.where(self.targeted, target[..., 1], direct[..., 1, -1])
        log_unit, origin = self.weights["units"].unbind(-2)
        law = self.mechanism.law((parents - origin) * ((-log_unit).exp() * self.reads), **self.own)
        return (
            linear.where(~self.targeted, target[..., 0]),
            log_scale.clamp(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT),
            law,
        )

    def terms(self, value: Tensor, parents: Tensor) -> Tensor:
        location, log_scale, law = self._law(parents)
        return law.log_prob((value - location) * (-log_scale).exp()) - log_scale

    def to_noise(self, value: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        location, log_scale, law = self._law(parents)
        noise, log_slope = normal_scores(law, (value - location) * (-log_scale).exp())
        return noise, log_slope - log_scale

    def from_noise(self, noise: Tensor, parents: Tensor) -> Tensor:
        location, log_scale, law = self._law(parents)
        return location + log_scale.exp() * law.icdf(_inside(torch.special.ndtr(noise)))


def normal_scores(law: Distribution, value: Tensor) -> tuple[Tensor, Tensor]:
    """The standard normal values of the same rank, and the logarithm of their slope."""
    noise = torch.special.ndtri(_inside(law.cdf(value)))
    return noise, law.log_prob(value) + (noise.square() + math.log(2 * math.pi)) / 2


def _inside(shares: Tensor) -> Tensor:
    least = torch.finfo(shares.dtype).eps
    return shares.clamp(least, 1 - least)


class Custom(Pointwise):
    def __init__(self, kind: type[Mechanism], n: int) -> None:
        mechanism = kind()
        own = {name: tuple(shape) for name, shape in mechanism.shapes(n).items()}
        sites = {PREFIX + name: (n, 1, math.prod(shape)) for name, shape in own.items()}
        shapes = {"direct": (n, 2, n + 1), "units": (n, 2, n), **sites, "intervened": (n, 2)}
        super().__init__(kind, shapes)
        self.mechanism, self.own = mechanism, own

    def latents(self, parameters: dict[str, Tensor], graph: Tensor, targeted: Tensor) -> CustomSCM:
        return CustomSCM(self, parameters, graph, targeted)


def check(kind: type[Mechanism], n: int) -> None:
    """Try a user's class as a fit would, with leading dimensions that no mistaken product can match."""
    name, rows, parents = kind.__name__, (n + 2, n + 1), torch.zeros(n + 2, n + 1, n)
    try:
        family = Custom(kind, n)
        law = family.mechanism.law(
            parents, **{key: torch.zeros(n + 2, 1, *shape) for key, shape in family.own.items()}
        )
        values = torch.stack([law.log_prob(parents[..., 0]), law.icdf(law.cdf(parents[..., 0]))])
    except NotImplementedError as error:
        raise ValueError(
            f"The distribution from {name}.law lacks log_prob, cdf or icdf. Return one with all three, such as a "
            "Normal, Laplace, Logistic, Gumbel or Cauchy, or a transform of one."
        ) from error
    except (TypeError, RuntimeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"{name} failed on parents of shape {tuple(parents.shape)} ({error}). Its shapes() must give a tuple "
            "for each weight. Its law() must take those by name, broadcast, and return a distribution."
        ) from error
    if values.shape[1:] != rows or law.event_shape:
        raise ValueError(
            f"{name}.law gives values of shape {tuple(values.shape[1:])}, not {rows}. Sum over parents."
        )
    if law.support is not constraints.real or not values.isfinite().all():
        raise ValueError(
            f"With weights of 0, {name}.law has no density on all real numbers. Return a real distribution, and make "
            "its scale positive, as with exp."
        )


def absent(name: str, own: Mapping[str, list[int]]) -> type[Mechanism]:
    """What stands for a user's class, in a file that was loaded without it."""

    class Absent(Mechanism):
        def shapes(self, n: int) -> dict[str, tuple[int, ...]]:
            return {key: tuple(shape) for key, shape in own.items()}

        def law(self, parents: Tensor, *args: Any, **weights: Any) -> NoReturn:
            raise ValueError(
                f"This needs the class of the fit's mechanisms. Use load(path, mechanisms={name})."
            )

    Absent.__name__ = name
    return Absent
