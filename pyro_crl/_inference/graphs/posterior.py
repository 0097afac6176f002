"""The probabilities of graphs and edges, for each mode."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyro
import torch
from torch import Tensor

from ..._model.families import terms_of
from ..._model.graphs import MAX_LISTED, greedy_dag, is_cyclic
from ..._model.priors import GraphPrior
from ..._model.program import sample_graph
from ..._model.scale_mixtures import ScaleMixture
from ..laplace.gaussian import Block, Quadratic
from ..laplace.mixture import CoefficientPrior, Mixtures
from ..training import Diverged
from .evidence import Evidence
from .gibbs import Samples, sample_graphs

DRAWS = 1000  # a mode; a budget, for a Monte Carlo error under 0.02 in a probability
PROPOSED = 300  # graphs that each mode's sampler lists; a budget, which edge probabilities don't depend on
SCALE_TOLERANCE = 12.0  # nats by which a choice of scales must trail to be dropped. It then holds under 1e-5
# A budget and a tolerance. Of more graphs than this, those that trail by so many nats in a rough pass are dropped.
# That leaves the pass room for an error of 45 nats.
MOST_UNSCREENED, GRAPH_TOLERANCE = 1000, 60.0


@dataclass(frozen=True)
class GraphPosterior:
    """M modes' posteriors over the same K graphs. Beyond five latents those need not hold all the mass.

    Attributes:
        graphs: (K, n, n).
        log_probs: (M, K).
        edges: (M, n, n) probabilities, over all DAGs.
        samples: for each mode, draws from all DAGs.
        hypotheses: for each mode, the probability of each of its likelihoods.
    """

    graphs: Tensor
    log_probs: Tensor
    edges: Tensor
    samples: list[Samples]
    hypotheses: list[Tensor]


def weigh_graphs(modes: list[Evidence], prior: GraphPrior) -> GraphPosterior:
    n, device = len(prior.log_odds), modes[0].scales.device
    # On CUDA a factorisation passes NaN on, and drawing from such probabilities ends the whole process.
    if not all(
        each.likelihoods.slope.isfinite().all() & each.likelihoods.precision.isfinite().all()
        for each in modes
    ):
        raise Diverged("the graphs' evidence was not finite")
    plausible = [_plausible(each, prior) for each in modes]
    hypotheses = [torch.zeros_like(each.likelihoods.constant) for each in modes]
    modes = [each.choosing(kept) for each, kept in zip(modes, plausible, strict=True)]
    if n <= MAX_LISTED:
        graphs = torch.as_tensor(prior.allowed()[0], device=device)
        if len(graphs) > MOST_UNSCREENED:
            graphs = graphs[torch.stack([_contending(each, graphs, prior) for each in modes]).any(0)]
    else:
        chains = [sample_graphs(each, prior, _clear_edges(each, prior)) for each in modes]
        graphs = torch.cat([propose(samples.graphs) for samples in chains]).unique(dim=0)
    evidence = [each.of_graphs(graphs) for each in modes]
    sampled = [each.graphs for each in chains] if n > MAX_LISTED else [None] * len(modes)
    log_probs, edges, drawn = marginals(graphs, prior, [each.logsumexp(0) for each in evidence], sampled)
    samples = []
    for r, index in enumerate(drawn):
        if n <= MAX_LISTED:
            own = Samples(graphs[index], evidence[r][:, index].T.softmax(1).multinomial(1)[:, 0])
            hypotheses[r][plausible[r]] = evidence[r].softmax(0) @ log_probs[r].exp()
        else:
            own = Samples(chains[r].graphs[index], chains[r].choice[index])
            hypotheses[r][plausible[r]] = chains[r].choice.bincount(
                minlength=len(plausible[r])
            ).double() / len(chains[r].choice)
        samples.append(Samples(own.graphs, plausible[r][own.choice]))
    return GraphPosterior(graphs, log_probs, edges, samples, hypotheses)


def marginals(
    graphs: Tensor, prior: GraphPrior, evidence: Sequence[Tensor], sampled: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """For each mode's (K,) log-evidence: the graphs' log-probabilities, the edges', and the places of draws.

    Those are among its ``sampled`` graphs if it has any, as the listed ones then need not hold all the mass.
    """
    log_prior = torch.as_tensor(prior.of_graphs(graphs.cpu().numpy()), device=graphs.device)
    log_probs, edges, drawn = [], [], []
    for own, samples in zip(evidence, sampled, strict=True):
        logits = _enumerated(log_prior, own)
        if samples is None:
            drawn.append(logits.exp().multinomial(DRAWS, replacement=True))
            edges.append(torch.tensordot(logits.exp(), graphs.to(logits), 1))
        else:
            drawn.append(torch.randperm(len(samples), device=graphs.device)[:DRAWS])
            logits = logits + _log_mass(graphs, samples)
            edges.append(_edges(graphs, logits.exp(), samples))
        log_probs.append(logits)
    return torch.stack(log_probs), torch.stack(edges), drawn


def _enumerated(log_prior: Tensor, log_evidence: Tensor) -> Tensor:
    """The posterior log-probabilities of the model's site ``graph``, once all others are integrated out."""
    if len(log_evidence) == 1:  # Pyro can't take the marginal of a site with one value
        return torch.zeros_like(log_evidence)

    def collapsed() -> None:
        pyro.factor("x", (log_evidence - log_evidence.max())[sample_graph(log_prior)])

    return (
        pyro.infer.TraceEnum_ELBO(max_plate_nesting=0)
        .compute_marginals(collapsed, lambda: None)["graph"]
        .logits.detach()
    )


def prior_links(prior: GraphPrior) -> Tensor:
    """(n, n): the prior probability of an edge either way."""
    if (prior.log_odds == prior.log_odds.T).all():
        return torch.as_tensor(prior.log_odds).sigmoid()
    flat = torch.zeros(1, *[prior.log_odds.size] * 2, dtype=torch.float64)
    any_prior = Mixtures.of([ScaleMixture(1 + flat[0, :, :1], 1 + flat[0, :, :1])])
    coefficients = CoefficientPrior(
        any_prior, any_prior[:0], terms_of("linear", len(prior.log_odds)).to(flat)
    )
    nothing = Evidence.of(
        Quadratic(flat[:, 0, 0], flat[:, 0], flat), coefficients, torch.as_tensor(~prior.forbidden)
    )
    edges = weigh_graphs([nothing], prior).edges[0]
    return edges + edges.T


def _widest(evidence: Evidence, prior: GraphPrior) -> Tensor:
    """The largest prior scale of each single coefficient, and the terms' scales under the saturated model."""
    singles, allowed = (
        evidence.prior.singles.widest,
        torch.as_tensor(~prior.forbidden, device=evidence.scales.device),
    )
    return torch.cat(
        [singles * evidence.prior.acting(allowed)[: len(singles)], evidence.scales[len(singles) :]]
    )


def _plausible(evidence: Evidence, prior: GraphPrior) -> Tensor:
    """The likelihoods that are not negligible, either under the saturated model or under a probable graph."""
    free, likelihoods = _widest(evidence, prior), evidence.likelihoods
    best = free * evidence.prior.acting(_clear_edges(evidence, prior))
    scores = likelihoods.constant + torch.stack(
        [Block.of(likelihoods.slope, likelihoods.precision, scales).log_integral for scales in (free, best)]
    )
    return (scores > scores.amax(1, keepdim=True) - SCALE_TOLERANCE).any(0).nonzero()[:, 0]


def _contending(evidence: Evidence, graphs: Tensor, prior: GraphPrior) -> Tensor:
    """(K,) booleans, by the likelihood that is the least sure."""
    choice = evidence.likelihoods.precision.diagonal(dim1=1, dim2=2).sum(1).argmin()
    scores = evidence.roughly(graphs, choice, _widest(evidence, prior))
    return scores > scores.max() - GRAPH_TOLERANCE


def _clear_edges(evidence: Evidence, prior: GraphPrior) -> Tensor:
    """A DAG of the edges that are clear in the saturated model, the largest first.

    Such an edge has a probable term, or a weight three standard errors from 0.
    """
    n, free, likelihoods = len(prior.log_odds), _widest(evidence, prior), evidence.likelihoods
    block = Block.of(likelihoods.slope, likelihoods.precision, free)
    best = (likelihoods.constant + block.log_integral).argmax()
    mean = block.given(free.new_zeros(1, 0), random=False)[0, best]
    variances = free.square() * torch.cholesky_inverse(block.factor[best]).diagonal()
    curves = mean[len(evidence.prior.singles) :].view(-1, evidence.terms.size) * (evidence.on > 0.5)[:, None]
    weights = (mean * (mean.square() > 9 * variances))[: n * n].view(n, n)
    sizes = weights.T.hypot(evidence.terms.by_edge(curves))
    return torch.as_tensor(greedy_dag(sizes.cpu().numpy(), prior.required), device=free.device)


def propose(samples: Tensor) -> Tensor:
    """The graphs that are most probable if edges are taken to be independent: from the samples, and the sparser."""
    edges = samples.double().mean(0)
    median = (edges > 0.5)[None]
    candidates = torch.cat(
        [samples[: len(samples) // 2], median[~torch.as_tensor(is_cyclic(median.cpu().numpy()))]]
    )
    candidates = candidates.unique(dim=0)
    return candidates[_log_independent(candidates, edges).argsort(descending=True)[:PROPOSED]]


def _log_independent(graphs: Tensor, edges: Tensor) -> Tensor:
    """The log-probability of each graph, if pairs of latents were independent."""
    pairs = torch.where(graphs, edges, torch.where(graphs.mT, edges.T, 1 - edges - edges.T))
    return pairs.clamp(min=1e-6).log().triu(1).sum((1, 2))


def _log_mass(listed: Tensor, samples: Tensor) -> Tensor:
    """The share of the posterior that the listed graphs hold, by the samples that did not propose them.

    Where few of those fall among them, it leans on what they would hold if pairs of latents were independent.
    """
    fresh = samples[len(samples) // 2 :]
    hits = (positions(fresh, listed) >= 0).sum()
    guess = _log_independent(listed, samples.double().mean(0)).logsumexp(0).clamp(max=0)
    return (hits + 1).to(guess).log() - (-guess).logaddexp(guess.new_tensor(len(fresh)).log())


def _edges(listed: Tensor, probs: Tensor, samples: Tensor) -> Tensor:
    """The listed graphs' part of each edge's probability, and the other samples' for the rest."""
    unlisted = positions(samples, listed) < 0
    rest = (samples[unlisted] if unlisted.any() else samples).to(probs).mean(0)
    return torch.tensordot(probs, listed.to(probs), 1) + (1 - probs.sum()) * rest


def positions(graphs: Tensor, listed: Tensor) -> Tensor:
    """Each graph's place among the listed ones, or −1."""
    distinct, labels = torch.cat([listed, graphs]).flatten(1).unique(dim=0, return_inverse=True)
    places = labels.new_full((len(distinct),), -1)
    places[labels[: len(listed)]] = torch.arange(len(listed), device=labels.device)
    return places[labels[len(listed) :]]
