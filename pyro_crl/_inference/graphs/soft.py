"""The causal graph under soft interventions, from the posterior over the graph of changes.

That posterior enters through each edge's Bayes factor, as if the pairs of latents were independent in it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..._model.graphs import MAX_LISTED, greedy_dag
from ..._model.interventions import Soft
from ..._model.linear import WEIGHT_SCALES
from ..._model.priors import GraphPrior
from ..._model.scale_mixtures import ScaleMixture
from ..program import MechanismDraws
from .gibbs import CHAINS, Samples
from .posterior import GraphPosterior, marginals, prior_links, propose

SWEEPS, BURN_IN = 30, 10  # a budget
LEAST_PROBABILITY = 1e-6  # a tolerance, for each state of a pair, so that no Bayes factor is infinite


def causal_graphs(changes: GraphPosterior, fitted: GraphPrior, prior: GraphPrior) -> GraphPosterior:
    """``fitted`` is the prior under which the changes were weighed, and ``prior`` that of the causal graph."""
    edges, links = changes.edges.double(), prior_links(fitted).to(changes.edges.device)
    odds = edges.clamp(min=LEAST_PROBABILITY) / (1 - edges - edges.mT).clamp(min=LEAST_PROBABILITY)
    log_factors = (odds / (links / 2 / (1 - links)).clamp(min=LEAST_PROBABILITY)).log()
    chains: list[Tensor | None] = [None] * len(edges)
    if len(links) <= MAX_LISTED:
        graphs = torch.as_tensor(prior.allowed()[0], device=edges.device)
    else:
        sampled = [
            _sample(own, prior, start.graphs) for own, start in zip(log_factors, changes.samples, strict=True)
        ]
        graphs, chains = torch.cat([propose(each) for each in sampled]).unique(dim=0), [*sampled]
    evidence = [Soft().log_evidence(graphs, own) for own in log_factors]
    log_probs, found, drawn = marginals(graphs, prior, evidence, chains)
    listed = [graphs[index] if own is None else own[index] for own, index in zip(chains, drawn, strict=True)]
    return GraphPosterior(
        graphs,
        log_probs,
        found,
        [Samples(each, index * 0) for each, index in zip(listed, drawn, strict=True)],
        changes.hypotheses,
    )


def with_prior_weights(draws: MechanismDraws, found: GraphPosterior) -> MechanismDraws:
    """The rows say nothing of an edge's weight, so it is drawn from its prior."""
    edges, scales = torch.stack([each.graphs for each in found.samples]).cpu(), draws.noise_scale
    standard = ScaleMixture(*scales.new_tensor(list(WEIGHT_SCALES.items())).T).sample(edges.shape)
    weights = edges * standard * scales[..., None, :] / scales[..., None]
    return replace(draws, edges=edges, weights=weights, curvature=draws.curvature * edges)


def _sample(log_factors: Tensor, prior: GraphPrior, starts: Tensor) -> Tensor:
    """By Gibbs sampling of each edge that the latents' positions allow, and of each position given the edges."""
    n, log_odds = len(log_factors), torch.as_tensor(prior.log_odds).to(log_factors)
    firsts = [
        greedy_dag(1.0 * (start & ~prior.forbidden), prior.required)
        for start in starts[:CHAINS].cpu().numpy()
    ]
    graphs = torch.stack([torch.as_tensor(each, device=starts.device) for each in firsts])
    places = (Soft().acting(graphs).sum(1) + torch.rand(len(graphs), n).to(log_odds)) / n
    chains, evidence, kept = (
        torch.arange(len(graphs), device=graphs.device),
        Soft().log_evidence(graphs, log_factors),
        [],
    )
    for _ in range(SWEEPS):
        for i in range(n):
            low, high = (places * graphs[:, :, i]).amax(1), places.where(graphs[:, i], 1).amin(1)
            places[:, i] = low.lerp(high, torch.rand_like(low))
            for j in range(i):
                edge = (
                    chains,
                    *torch.where(places[:, i] < places[:, j], *chains.new_tensor([[[i], [j]], [[j], [i]]])),
                )
                other = graphs.index_put(edge, ~graphs[edge])
                rival = Soft().log_evidence(other, log_factors)
                odds = rival - evidence + torch.where(graphs[edge], -1, 1) * log_odds[edge[1:]]
                flipped = torch.rand_like(odds) < odds.sigmoid()
                graphs, evidence = other.where(flipped[:, None, None], graphs), rival.where(flipped, evidence)
        kept.append(graphs)
    return torch.cat(kept[BURN_IN:])
