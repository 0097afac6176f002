"""What steps 1 to 3 hand to the last, whichever way the rows were coded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .._model.noisy import Variational
from .._model.reduction import Reduction
from .._model.screen import Readout
from .laplace.approximation import Approximation
from .laplace.expansion import Laplace
from .layout import Layout
from .rows import Rows


@dataclass(frozen=True)
class Experiments:
    """All E of them, under one graph.

    Attributes:
        scatter: (E, n + 1, n + 1), the sum of u uᵀ over the rows that follow their environment's own mechanisms,
            where u is the latents followed by a 1.
        escapes: (E, 1) log-odds, or None if no row escapes.
        perturbed: (N,), each row's probability.
        outliers: (N,) booleans.
        reduction: from the rows to their codes.
        codes: the expected ones of at least the reference rows and those of each latent's anchor, without outliers.
    """

    scatter: Tensor
    escapes: Tensor | None
    perturbed: Tensor
    outliers: Tensor
    reduction: Reduction | Variational | Readout
    codes: Rows

    @classmethod
    def of(cls, peak: Laplace, targeted: Tensor, reduction: Reduction | Variational, codes: Rows) -> Self:
        """From an approximation that has them all, and their (E,) probabilities of having a target."""
        rows, outliers = peak.unmixed, peak.unmixed.ordinary < 0.5
        perturbed = rows.perturbed * targeted[rows.codes.environment]
        return cls(rows.scatter, peak.values.get("escapes"), perturbed, outliers, reduction, codes[~outliers])


@dataclass(frozen=True)
class Approximated:
    """The graphs are weighed on a panel of the environments, which is all of them but in a screen.

    Attributes:
        layout: of all E environments.
        panel: the places of its environments, in rising order.
        codes: the expected ones of the panel's rows.
        training: those that the mixing is fitted to, which have their ties broken or are drawn.
        kept: the approximation whose mixing the result takes.
        modes: those that weigh the graphs.
        weights: of the modes.
        targets: gives a mode's (E, T) log-probabilities, from its place and the probabilities of its hypotheses.
        experiments: gives them at a peak of ``kept``, from their (E,) probabilities of having a target.
    """

    layout: Layout
    panel: Tensor
    codes: Rows
    training: Rows
    kept: Approximation
    modes: list[Approximation]
    weights: Tensor
    targets: Callable[[int, Tensor], Tensor]
    experiments: Callable[[Laplace, Tensor], Experiments]

    def spread(self, values: Tensor) -> Tensor:
        """The panel's (P, ...) values among zeros for the other environments."""
        zeros = values.new_zeros(len(self.layout.choice), *values.shape[1:])
        return torch.index_copy(zeros, 0, self.panel, values)
