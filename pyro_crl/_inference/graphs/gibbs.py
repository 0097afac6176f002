"""A Gibbs sampler over graphs that are too many to list.

The prior draws a uniform order, and then each forward edge. Here each latent has a uniform position in [0, 1]. A step
draws one latent's position together with its edge to one other latent, so that it can add, remove or reverse an edge.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._model.priors import GraphPrior
from ..laplace.gaussian import Quadratic
from .evidence import Present, mixture, pick

# A budget, for a Monte Carlo error of about 0.01 in an edge's probability.
CHAINS, BURN_IN, SWEEPS = 200, 40, 60


@dataclass(frozen=True)
class Samples:
    graphs: Tensor  # (S, n, n)
    choice: Tensor  # (S,), among the likelihoods


def sample_graphs(likelihoods: Quadratic, prior: GraphPrior, start: Tensor) -> Samples:
    """From a batch of likelihoods that include their prior probabilities, and a DAG that the prior allows."""
    chains, graphs, choices = _Chains(likelihoods, prior, start), [], []
    pairs = list(itertools.combinations(range(len(start)), 2))
    for sweep in range(BURN_IN + SWEEPS):
        chains.draw_weights()
        for pair in pairs:
            chains.draw_edge(*(pair if sweep % 2 else pair[::-1]))
        graphs.append(chains.scales.mT > 0)
        choices.append(chains.choice)
    return Samples(torch.cat(graphs[BURN_IN:]), torch.cat(choices[BURN_IN:]))


class _Chains:
    """``scales`` and ``weights`` are (chains, effect, cause), and 0 where there is no edge."""

    def __init__(self, likelihoods: Quadratic, prior: GraphPrior, start: Tensor) -> None:
        like, n = likelihoods.slope, len(start)
        variances, log_shares = mixture(like)
        self.likelihoods, self.variances = likelihoods, torch.cat([like.new_zeros(1), variances])
        # The log-prior of each (cause, effect) being absent, or present with each variance, if the cause comes first.
        odds, required = (torch.as_tensor(x, device=like.device) for x in (prior.log_odds, prior.required))
        present = odds.where(~required, 0)[..., None] + log_shares
        self.log_prior = torch.cat([(~required).to(like).log()[..., None], present], -1)
        self.log_prior[required.T] = -torch.inf
        self.scales = start.T.to(like).repeat(CHAINS, 1, 1)
        depth = like.new_zeros(n)
        for _ in range(n):
            depth = ((depth[:, None] + 1) * start).amax(0)
        self.positions = (depth + torch.rand(CHAINS, n).to(like)) / (depth.max() + 1)

    def draw_weights(self) -> None:
        """The choice of likelihood, with the weights integrated out; and then all weights at once."""
        scales, options = (
            self.scales.flatten(1),
            torch.arange(len(self.likelihoods.slope), device=self.scales.device),
        )
        evidence = [
            Present(self.likelihoods, k.expand(CHAINS), scales > 0).block(scales).log_integral
            for k in options
        ]
        self.choice = pick(self.likelihoods.constant + torch.stack(evidence, 1))
        self.weights = Present(self.likelihoods, self.choice, scales > 0).draw(scales).view_as(self.scales)

    def draw_edge(self, i: int, j: int) -> None:
        """Latent i's position and its edge with j, given all else."""
        n, places, variances = self.scales.shape[1], self.positions, self.variances
        for table in (self.scales, self.weights):
            table[:, j, i] = table[:, i, j] = 0
        low = (places * (self.scales[:, i] > 0)).amax(1)
        high = places.where(self.scales[:, :, i] > 0, 1).amin(1)
        bounds = torch.stack([low, places[:, j].clamp(low, high), high], 1)

        both = self.choice[:, None], self.choice.new_tensor([j * n + i, i * n + j])
        rows = self.likelihoods.precision[both]
        slope = self.likelihoods.slope[both] - (rows * self.weights.view(CHAINS, 1, -1)).sum(-1)
        shrinkage = 1 + self.likelihoods.precision[*both, both[1]][..., None] * variances
        posterior = variances / shrinkage
        logits = (slope[..., None].square() * posterior - shrinkage.log()) / 2
        logits = logits + self.log_prior[[i, j], [j, i]] + bounds.diff().log()[..., None]

        chosen = pick(logits.flatten(1))[:, None]
        after, variance = chosen // len(variances), posterior.flatten(1).gather(1, chosen)
        weight = variance * slope.gather(1, after) + variance.sqrt() * torch.randn_like(variance)
        places[:, i] = bounds.gather(1, after).lerp(bounds.gather(1, after + 1), torch.rand_like(weight))[
            :, 0
        ]
        edge = both[1][after]
        self.weights.view(CHAINS, -1).scatter_(1, edge, weight)
        self.scales.view(CHAINS, -1).scatter_(1, edge, variances[chosen % len(variances)].sqrt())
