"""What a user's mechanism must say, and what the Pyro program needs of a family of mechanisms.

``graph`` is (..., n, n), and ``targeted`` is (..., environments, 1, n); both are boolean.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal, cast

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .scm import SCM
from .sites import PriorHook, Sites


class Mechanism(ABC):
    """A kind of mechanism of your own. Pass the subclass, not an instance, as ``mechanisms=``.

    A latent is w · parents + b + σ u, where u follows :meth:`law`. The library fits w, b and σ, and each latent has its
    own copy of your weights. A target has its own b and σ, and its parents are all 0.

    Each latent is signed so that its first experiment raises it. If your law is skewed or one-sided, write it for that
    sign, or give it a weight that can mirror it.

    Example:
        >>> import pyro.distributions as dist
        >>> class Saturating(Mechanism):
        ...     def shapes(self, n):
        ...         return {"gain": (n,)}
        ...     def law(self, parents, gain):
        ...         return dist.Laplace((2 * gain * parents.tanh()).sum(-1), 0.7)
        >>> Saturating().law(torch.zeros(5, 3), gain=torch.ones(3)).batch_shape
        torch.Size([5])
    """

    @abstractmethod
    def shapes(self, n: int) -> dict[str, tuple[int, ...]]:
        """The name and shape of each of one latent's weights, given n latents. All have standard normal priors."""

    @abstractmethod
    def law(self, parents: Tensor, *args: Any, **weights: Any) -> Distribution:
        """The distribution of u: over all real numbers, with ``log_prob``, ``cdf`` and ``icdf``.

        With all weights near 0, where the fit starts, it should have a mean near 0 and a variance near 1.

        Args:
            parents: (..., n), the latents, roughly standardised, with 0 for each that is no parent.
            weights: each by its name, as ``(..., *shape)``. The leading dimensions broadcast, and are the batch shape.
        """


Kind = Literal["linear", "location_scale", "flow"] | type[Mechanism]


def name_of(kind: Kind) -> str:
    return kind if isinstance(kind, str) else kind.__name__


class Family(nn.Module, ABC):
    """A prior over each latent's law given its parents, and over its law under intervention."""

    kind: Kind

    @abstractmethod
    def base(self, prior: PriorHook) -> Sites:
        """Sample, as Pyro sites, the parameters that all environments share."""

    @abstractmethod
    def intervened(self, prior: PriorHook) -> Sites:
        """Sample the parameters of the targets. This runs inside the environments' plate."""

    def drift(self, prior: PriorHook, sites: Sites, scales: Tensor) -> Sites:
        """Sample any drift of the coefficients, given the (n,) scale of each latent's own drift."""
        return {}

    @abstractmethod
    def latents(self, parameters: dict[str, Tensor], graph: Tensor, targeted: Tensor) -> SCM:
        """The joint distribution of the n latents in each environment."""

    @abstractmethod
    def guide(self, copies: int, n_environments: int) -> "MechanismGuide":
        """An unfitted guide."""


class MechanismGuide(nn.Module, ABC):
    """A variational posterior over the same sites, with one copy for each graph."""

    @abstractmethod
    def base(self, copy: Tensor, graph: Tensor) -> None: ...

    @abstractmethod
    def intervened(self, copy: Tensor, targeted: Tensor) -> None: ...

    @abstractmethod
    def centre(self, copy: Tensor, environment: Tensor) -> dict[str, Tensor]:
        """The posterior mean of each site, in the (environments, 1) given."""

    def draw(self, copy: Tensor, graph: Tensor, targeted: Tensor) -> dict[str, Tensor]:
        """A value of each site."""
        with pyro.poutine.trace() as tracer:
            self.base(copy, graph)
            self.intervened(copy, targeted)
        return {name: cast(Tensor, node["value"]) for name, node in tracer.trace.nodes.items()}


def by_environment(table: Tensor, copy: Tensor) -> Tensor:
    """Index (copies, E, ...) values by copy, and put E at the place of the environments' plate."""
    return table[copy, torch.arange(table.shape[1], device=table.device)[:, None]]
