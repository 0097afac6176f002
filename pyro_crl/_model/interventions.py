"""What an intervention does to its target's edges.

A perfect one cuts them. A soft one keeps them, and perhaps their weights. Adding some of its ancestors to a latent
changes nothing that soft interventions can show, so a fit takes the version of each latent that its intervention
leaves without parents. That version has a usual mechanism which reads the ancestors whose effect the intervention
changes, and no others. The fit is then that of perfect interventions, on this *graph of changes*.
"""

import math

import torch
from torch import Tensor

KEEPS_WEIGHTS = 0.5  # the prior probability that a latent's soft interventions change none of its weights
CHANGED = 0.75  # if they change some, that of each ancestor's effect being among those


class Interventions:
    """Perfect ones."""

    name, cuts = "perfect", True

    def acting(self, graphs: Tensor) -> Tensor:
        """The edges that the fitted mechanisms may read, under (..., n, n) causal graphs."""
        return graphs


class Soft(Interventions):
    name, cuts = "soft", False

    def acting(self, graphs: Tensor) -> Tensor:
        paths = graphs.float()
        for _ in range(graphs.shape[-1].bit_length()):
            paths = (paths + paths @ paths).clamp(max=1)
        return paths > 0

    def log_evidence(self, graphs: Tensor, log_factors: Tensor) -> Tensor:
        """Of (..., n, n) causal graphs, given the (n, n) log Bayes factor of each edge of the graph of changes."""
        each = (log_factors + math.log(CHANGED)).logaddexp(log_factors.new_tensor(1 - CHANGED).log())
        changed = (each * self.acting(graphs)).sum(-2) + math.log(1 - KEEPS_WEIGHTS)
        return changed.logaddexp(torch.full_like(changed, math.log(KEEPS_WEIGHTS))).sum(-1)


INTERVENTIONS = {each.name: each for each in (Interventions(), Soft())}
