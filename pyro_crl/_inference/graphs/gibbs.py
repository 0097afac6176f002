"""Gibbs samplers: over the coefficients of given graphs, and over graphs that are too many to list.

The prior draws a uniform order, and then each forward edge. Here each latent has a uniform position in [0, 1]. A step
draws one latent's position together with its edge to one other latent, so that it can add, remove or reverse an edge.
An edge stays while a term that needs it is on.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.priors import GraphPrior
from .evidence import Evidence, Present

# A budget, for a Monte Carlo error of about 0.01 in an edge's probability.
CHAINS, BURN_IN, SWEEPS = 300, 16, 32
CHOICE_EVERY = 4  # a budget: sweeps between draws of the choice of likelihood, which is the costliest step
SCALE_SWEEPS = 8  # a budget: sweeps over the coefficients of given graphs and their scales


@dataclass(frozen=True)
class Samples:
    graphs: Tensor  # (S, n, n)
    choice: Tensor  # (S,), among the likelihoods


def sample_graphs(evidence: Evidence, prior: GraphPrior, start: Tensor) -> Samples:
    """From a DAG that the prior allows."""
    chains, graphs, choices = _GraphChains(evidence, prior, start), [], []
    pairs = list(itertools.combinations(range(len(start)), 2))
    for sweep in range(BURN_IN + SWEEPS):
        if sweep % CHOICE_EVERY == 0:
            chains.draw_choice()
        chains.draw_coefficients()
        chains.draw_terms()
        for pair in pairs:
            chains.draw_edge(*(pair if sweep % 2 else pair[::-1]))
        graphs.append(chains.graphs)
        choices.append(chains.choice)
    return Samples(torch.cat(graphs[BURN_IN:]), torch.cat(choices[BURN_IN:]))


def draw_coefficients(evidence: Evidence, samples: Samples) -> Tensor:
    """An (S, D) draw for each graph, under its own choice among the likelihoods."""
    parts = []
    for graphs, choice in zip(samples.graphs.split(CHAINS), samples.choice.split(CHAINS), strict=True):
        chains = _Chains(evidence, graphs, choice)
        for _ in range(SCALE_SWEEPS):
            chains.draw_coefficients()
            chains.draw_terms()
            chains.draw_weight_scales()
        chains.draw_coefficients()
        parts.append(chains.values)
    return torch.cat(parts)


def pick(logits: Tensor) -> Tensor:
    """A categorical draw along the last dimension, by the Gumbel trick."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)


class _Chains:
    """``scales`` and ``values`` are (chains, D), and 0 for an absent edge or a term that is off."""

    def __init__(self, evidence: Evidence, graphs: Tensor, choice: Tensor) -> None:
        self.evidence, self.likelihoods, self.choice = evidence, evidence.likelihoods, choice
        prior, size, self.n = evidence.prior, evidence.terms.size, graphs.shape[-1]
        probable = torch.cat([evidence.singles, evidence.on.repeat_interleave(size)]) > 0.5
        probable[: self.n**2] = True
        self.scales = (prior.acting(graphs) & probable) * evidence.scales.clamp(min=1)
        self.values = torch.zeros_like(self.scales)
        # Each single coefficient that is no weight is a block of its own, before those of the terms.
        self.further = len(prior.singles) - self.n**2
        self.blocks = [(slice(k, k + 1), prior.singles[k]) for k in range(self.n**2, len(prior.singles))]
        starts = range(len(prior.singles), len(probable), size)
        self.blocks += [(slice(start, start + size), prior.blocks[k]) for k, start in enumerate(starts)]
        self.spectra = [torch.linalg.eigh(self.likelihoods.precision[:, own, own]) for own, _ in self.blocks]

    @property
    def graphs(self) -> Tensor:
        return self.scales[:, : self.n**2].unflatten(1, (self.n, self.n)).mT > 0

    def draw_choice(self) -> None:
        """With the coefficients integrated out."""
        options = torch.arange(len(self.likelihoods.slope), device=self.choice.device)
        evidence = [
            Present(self.likelihoods, k.expand_as(self.choice), self.scales > 0)
            .block(self.scales)
            .log_integral
            for k in options
        ]
        self.choice = pick(self.likelihoods.constant + torch.stack(evidence, 1))

    def draw_coefficients(self) -> None:
        self.values = Present(self.likelihoods, self.choice, self.scales > 0).draw(self.scales)

    def draw_weight_scales(self) -> None:
        (variances, log_shares), scales = (
            vars(self.evidence.prior.singles[: self.n**2]).values(),
            self.scales[:, : self.n**2],
        )
        logits = log_shares - (variances.log() + self.values[:, : self.n**2, None].square() / variances) / 2
        scales.copy_(variances.gather(1, pick(logits).T).T.sqrt() * (scales > 0))

    def draw_terms(self) -> None:
        """Each block's scale and coefficients, given all others."""
        terms, chains = self.evidence.terms, torch.arange(len(self.choice), device=self.choice.device)
        acting = pad(terms.acting(self.graphs), (self.further, 0), value=True)
        for k, ((own, mixture), (information, axes)) in enumerate(
            zip(self.blocks, self.spectra, strict=True)
        ):
            self.values[:, own], options = 0, pad(mixture.variances[1:].sqrt(), (1, 0))
            taken = (self.values @ self.likelihoods.precision[..., own])[self.choice, chains]
            slope = (self.likelihoods.slope[self.choice, own] - taken)[:, None] @ axes[self.choice]
            shrinkage = 1 + information[self.choice, None].clamp(min=0) * options[:, None] ** 2
            posterior = options[:, None] ** 2 / shrinkage
            logits = (slope.square() * posterior - shrinkage.log()).sum(-1) / 2 + mixture.log_shares
            chosen = pick(logits) * acting[:, k]
            variance = posterior[chains, chosen]
            drawn = variance * slope[:, 0] + variance.sqrt() * torch.randn_like(variance)
            self.values[:, own] = (axes[self.choice] @ drawn[..., None])[..., 0]
            self.scales[:, own] = options[chosen, None]


class _GraphChains(_Chains):
    def __init__(self, evidence: Evidence, prior: GraphPrior, start: Tensor) -> None:
        like, n = evidence.scales, len(start)
        super().__init__(evidence, start.expand(CHAINS, n, n), evidence.places.new_zeros(CHAINS))
        variances, log_shares = (
            x.view(n, n, -1).transpose(0, 1) for x in vars(evidence.prior.singles[: n * n]).values()
        )
        self.variances = pad(variances, (1, 0))
        # The log-prior of each (cause, effect) being absent, or present with each variance, if the cause comes first.
        odds, required = (torch.as_tensor(x, device=like.device) for x in (prior.log_odds, prior.required))
        present = odds.where(~required, 0)[..., None] + log_shares
        self.log_prior = torch.cat([(~required).to(like).log()[..., None], present], -1)
        self.log_prior[required.T] = -torch.inf
        depth = like.new_zeros(n)
        for _ in range(n):
            depth = ((depth[:, None] + 1) * start).amax(0)
        self.positions = (depth + torch.rand(CHAINS, n).to(like)) / (depth.max() + 1)

        both = evidence.terms, evidence.others
        self.needs = torch.cat([terms.edges.mT.flatten(1) for terms in both]).to(like)
        self.least = torch.cat([terms.least for terms in both])
        self.log_off = torch.cat([evidence.prior.blocks.log_shares[:, 0], evidence.log_factors])
        self.involved = [column.nonzero()[:, 0] for column in self.needs.T]

    def draw_edge(self, i: int, j: int) -> None:
        """Latent i's position and its edge with j, given all else."""
        n, places, variances = self.n, self.positions, self.variances[[i, j], [j, i]]
        both = self.choice[:, None], self.choice.new_tensor([j * n + i, i * n + j])
        self.scales[:, both[1]] = self.values[:, both[1]] = 0
        low = (places * (self.scales[:, i * n : (i + 1) * n] > 0)).amax(1)
        high = places.where(self.scales[:, i : n * n : n] > 0, 1).amin(1)
        bounds = torch.stack([low, places[:, j].clamp(low, high), high], 1)

        chains = torch.arange(CHAINS, device=self.choice.device)
        taken = (self.values @ self.likelihoods.precision[:, both[1]].mT)[self.choice, chains]
        slope = self.likelihoods.slope[both] - taken
        shrinkage = 1 + self.likelihoods.precision[*both, both[1]][..., None] * variances
        posterior = variances / shrinkage
        logits = (slope[..., None].square() * posterior - shrinkage.log()) / 2
        logits = logits + self.log_prior[[i, j], [j, i]] + bounds.diff().log()[..., None]
        for way, place in enumerate((j * n + i, i * n + j)):
            if len(self.involved[place]):
                factor, held = self._through(self.involved[place])
                logits[:, way, 1:] += factor[:, None]
                logits[:, way, 0].masked_fill_(held, -torch.inf)
                logits[:, 1 - way].masked_fill_(held[:, None], -torch.inf)

        chosen = pick(logits.flatten(1))[:, None]
        after, variance = chosen // variances.shape[1], posterior.flatten(1).gather(1, chosen)
        weight = variance * slope.gather(1, after) + variance.sqrt() * torch.randn_like(variance)
        places[:, i] = bounds.gather(1, after).lerp(bounds.gather(1, after + 1), torch.rand_like(weight))[
            :, 0
        ]
        edge = both[1][after]
        self.values.scatter_(1, edge, weight)
        self.scales.scatter_(1, edge, variances.flatten()[chosen].sqrt())

    def _through(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        """Of these terms, those that an absent edge would let act: their log-factor if off, and whether any is on."""
        present = (self.scales[:, : self.n**2] > 0).to(self.needs)
        waiting = present @ self.needs[terms].T == self.least[terms] - 1
        known = terms[terms < len(self.evidence.terms)]
        on = self.scales[:, self.n**2 + self.further + self.evidence.terms.size * known] > 0
        return waiting.to(self.needs) @ self.log_off[terms], (waiting[:, : len(known)] & on).any(1)
