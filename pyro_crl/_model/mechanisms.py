"""What the Pyro program needs of a family of mechanisms.

``graph`` is (..., n, n), and ``targeted`` is (..., environments, 1, n); both are boolean.
"""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor, nn

from .scm import SCM

Family = Literal["linear", "location_scale", "flow"]


class Mechanisms(nn.Module, ABC):
    """A prior over each latent's law given its parents, and over its law under intervention."""

    name: Family

    @abstractmethod
    def base(self, graph: Tensor) -> dict[str, Tensor]:
        """Sample, as Pyro sites, the parameters that all environments share."""

    @abstractmethod
    def intervened(self, targeted: Tensor) -> dict[str, Tensor]:
        """Sample the parameters of the targets. This runs inside the environments' plate."""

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


def by_environment(table: Tensor, copy: Tensor) -> Tensor:
    """Index (copies, E, ...) values by copy, and put E at the place of the environments' plate."""
    return table[copy, torch.arange(table.shape[1], device=table.device)[:, None]]
