import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from pyro_crl import simulate
from pyro_crl._inference.graphs import posterior
from pyro_crl._inference.graphs.evidence import Evidence
from pyro_crl._inference.graphs.gibbs import draw_coefficients
from pyro_crl._inference.graphs.posterior import prior_links
from pyro_crl._inference.initialise.matching import marginals
from pyro_crl._inference.laplace.expansion import Laplace
from pyro_crl._inference.laplace.gaussian import Block, Quadratic
from pyro_crl._inference.laplace.mixture import CoefficientPrior, Mixtures
from pyro_crl._inference.laplace.saturated import Saturated
from pyro_crl._inference.moments import Moments
from pyro_crl._model import conjugate
from pyro_crl._model.families import terms_of
from pyro_crl._model.graphs import all_dags
from pyro_crl._model.linear import OFFSET_SCALE, WEIGHT_SCALES
from pyro_crl._model.priors import GraphPrior
from pyro_crl._model.scale_mixtures import OFF, ScaleMixture
from pyro_crl._model.terms import TERM_SCALES

PRIORS = [None, 0.1, {(0, 1): 1, (2, 1): 0, (2, 0): 0.7}]


def likelihoods(n, count=1, error=0.12):
    """Of correlated weights, some of them near the limit of detection."""
    rows = torch.randn(count, 3 * n * n, n * n).double()
    precision = rows.mT @ rows / (3 * n * n * error**2)
    slope = precision @ (0.2 * torch.randn(n * n).double())
    return Quadratic(-Block.of(slope, precision, torch.ones_like(slope)).log_integral, slope, precision)


def evidence_of(likelihoods, allowed, terms=None, further=()):
    """Under the model's priors, and those of any further single coefficients."""
    terms = terms_of("linear", len(allowed)).to(likelihoods.slope) if terms is None else terms
    weights = ScaleMixture(*torch.tensor(list(WEIGHT_SCALES.items())).T).expand(allowed.shape)
    blocks = Mixtures.of([ScaleMixture(torch.tensor(TERM_SCALES), terms.shares)])
    return Evidence.of(
        likelihoods, CoefficientPrior(Mixtures.of([weights, *further]), blocks, terms), allowed
    )


def weigh_graphs(modes, prior, terms=None):
    allowed = torch.as_tensor(~prior.forbidden)
    return posterior.weigh_graphs([evidence_of(each, allowed, terms) for each in modes], prior)


def with_terms(n, which, count=1):
    """Some terms, and likelihoods under which the first two are near the limit of detection."""
    terms = terms_of("flow", n).to(torch.zeros(()).double())[torch.tensor(which)]
    size = n * n + 8 * len(terms)
    rows = torch.randn(count, 6 * size, size).double()
    precision = rows.mT @ rows / (6 * size * 0.12**2)
    values = 0.12 * torch.randn(size).double()
    values[n * n : n * n + 16] *= 2.4
    slope = precision @ values
    return Quadratic(
        -Block.of(slope, precision, torch.ones_like(slope)).log_integral, slope, precision
    ), terms


def assignments(graph):
    """Every choice of a scale for each edge, with a row for each effect; and its log-probability."""
    for choice in itertools.product(WEIGHT_SCALES, repeat=int(graph.sum())):
        scales = torch.zeros(graph.shape).double().masked_scatter(graph.T, torch.tensor(choice).double())
        yield scales, sum(np.log(WEIGHT_SCALES[scale]) for scale in choice)


def test_the_evidence_is_the_sum_over_the_scales_of_all_edges():
    found, graphs = (batch := likelihoods(3))[0], torch.tensor(all_dags(3))
    exact = [
        torch.stack(
            [
                Block.of(found.slope, found.precision, s.flatten()).log_integral + p
                for s, p in assignments(graph)
            ]
        )
        for graph in graphs
    ]
    exact = found.constant + torch.stack([terms.logsumexp(0) for terms in exact])
    assert exact.std() > 0.5
    evidence = evidence_of(batch, ~torch.eye(3, dtype=torch.bool))
    torch.testing.assert_close(evidence.of_graphs(graphs)[0], exact, atol=0.02, rtol=0)


def test_the_evidence_is_the_sum_over_the_scales_of_all_terms_too():
    """Two curves, a term of two parents, and a shape."""
    (batch, terms), graphs, exact = with_terms(3, [0, 12, 2, 18]), torch.tensor(all_dags(3)), []
    choices = torch.cartesian_prod(*[torch.arange(4)] * 4)
    blocks = torch.tensor(TERM_SCALES).double()[choices].repeat_interleave(8, 1)
    log_shares = terms.shares[0].log()[choices].sum(1)
    for graph in graphs:
        own, each = blocks * terms.acting(graph).repeat_interleave(8), []
        for weights, log_prob in assignments(graph):
            scales = torch.cat([weights.flatten().expand(len(own), -1), own], 1)
            each.append(Block.of(batch.slope, batch.precision, scales).log_integral + log_shares + log_prob)
        exact.append(batch.constant[0] + torch.cat(each).logsumexp(0))
    evidence = evidence_of(batch, ~torch.eye(3, dtype=torch.bool), terms)
    assert len(evidence.terms) and len(evidence.others)
    torch.testing.assert_close(evidence.of_graphs(graphs)[0], torch.stack(exact), atol=0.2, rtol=0)


@pytest.mark.parametrize("listed", [2, 1])
@pytest.mark.parametrize("size", [0.25, 0.4])
def test_a_further_coefficient_that_competes_with_an_edge_has_its_exact_probability(
    size, listed, monkeypatch
):
    """The rows fix the sum of it and a weight well, and their difference badly."""
    monkeypatch.setattr(posterior, "MAX_LISTED", listed)
    rows = torch.tensor([[0, 0, 10, 0, 10], [0, 0, 2, 0, -2], [0, 10, 0, 0, 0]]).double()
    precision, prior = (rows.T @ rows)[None], GraphPrior.of(2)
    batch = Quadratic(torch.zeros(1).double(), precision[..., 4] * size, precision)
    scales, shares, joint = (
        torch.tensor([OFF, 0.5]).double(),
        torch.tensor([0.8, 0.2]).double(),
        torch.zeros(3, 2).double(),
    )
    for k, (graph, log_prior) in enumerate(zip(*map(torch.tensor, prior.allowed()), strict=True)):
        for (weights, log_prob), on in itertools.product(assignments(graph), range(2)):
            own = Block.of(
                batch.slope, precision, torch.cat([weights.flatten(), scales[on, None]])
            ).log_integral[0]
            joint[k, on] += shares[on] * (own + log_prob + log_prior).exp()
    joint /= joint.sum()
    evidence = evidence_of(
        batch, ~torch.eye(2, dtype=torch.bool), further=[ScaleMixture(scales[None], shares)]
    )
    found = posterior.weigh_graphs([evidence], prior)
    assert 0.15 < joint[:, 1].sum() < 0.85
    torch.testing.assert_close(
        found.edges[0],
        torch.tensordot(joint.sum(1), torch.tensor(all_dags(2)).double(), 1),
        atol=0.04,
        rtol=0,
    )
    on = draw_coefficients(evidence, found.samples[0])[:, 4] != 0
    assert on.double().mean().item() == pytest.approx(joint[:, 1].sum().item(), abs=0.05)


def test_the_sampler_agrees_with_enumeration_on_curved_edges(monkeypatch):
    (found, terms), prior = with_terms(4, [0, 24, 3, 15, 30, 48], count=2), GraphPrior.of(4)
    exact, straight = (
        weigh_graphs([found], prior, terms),
        Quadratic(found.constant, found.slope[:, :16], found.precision[:, :16, :16]),
    )
    assert (exact.edges - weigh_graphs([straight], prior).edges).abs().max() > 0.2
    monkeypatch.setattr(posterior, "MAX_LISTED", 3)
    monkeypatch.setattr(posterior, "PROPOSED", 2)
    torch.testing.assert_close(weigh_graphs([found], prior, terms).edges, exact.edges, atol=0.04, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_given_the_latents_the_probabilities_are_the_exact_conjugate_ones(
    seed, unmixed, monkeypatch, unvalidated
):
    """Given its scales the prior is conjugate, as the noise terms have a variance of 1."""
    weights = np.triu(np.random.default_rng(seed).normal(0, 0.06, (3, 3)), 1)
    truth = simulate(3, rows=1000, weights=weights, noise_scales=1, seed=seed)
    u = pad(torch.tensor(np.stack(list(truth.latents.values()))), (0, 1), value=1.0)
    scatter, targets, prior = u.mT @ u, torch.tensor(truth.targets), GraphPrior.of(3)
    graphs, exact = torch.tensor(all_dags(3)), []
    for graph in graphs:
        terms = []
        for scales, log_prob in assignments(graph):
            for j, own in enumerate(pad(scales + (scales == 0), (0, 1), value=OFFSET_SCALE)):
                monkeypatch.setattr(conjugate, "prior_scales", lambda *_, own=own: own)
                log_prob = log_prob + conjugate.log_evidence(scatter, graph, targets)[j]
            terms.append(log_prob)
        exact.append(torch.stack(terms).logsumexp(0))
    exact = (torch.stack(exact) + torch.tensor(prior.of_graphs(graphs.numpy()))).softmax(0)

    (mode, codes), zeros = unmixed(truth), torch.zeros(3, 4).double()
    normal = {
        "unmixing": zeros + torch.eye(3, 4),
        "coefficients": zeros,
        "tails": zeros[:, 0] - 4,
        "outliers": zeros[0, 0] - 24,
    }
    mode = replace(mode, values=mode.values | normal | marginals(Moments(scatter[None], zeros[0, :1])))
    # Given the latents, only their scales and origins are left of the mixing.
    held = {"unmixing": pad(torch.eye(3), (0, 1), value=1.0)} | dict.fromkeys(
        ("tails", "outliers", "drift"), 0.0
    )
    laplace = Laplace.at(Saturated.of(mode, codes, mode.layout.movable), mode.values, held, final=True)
    found = weigh_graphs([Quadratic.stack([laplace.marginal(laplace.prior).likelihood])], prior)
    assert 0.1 < exact.max() < 0.95
    torch.testing.assert_close(found.log_probs[0].exp(), exact, atol=0.05, rtol=0)


@pytest.mark.parametrize("edge_prior", PRIORS)
def test_the_sampler_agrees_with_enumeration(edge_prior, monkeypatch):
    found, prior = likelihoods(4, count=2), GraphPrior.of(4, edge_prior)
    exact = weigh_graphs([found], prior)
    monkeypatch.setattr(posterior, "MAX_LISTED", 3)
    monkeypatch.setattr(posterior, "PROPOSED", 10)
    sampled = weigh_graphs([found], prior)
    assert ((exact.edges > 0.1) & (exact.edges < 0.9)).any()
    torch.testing.assert_close(sampled.edges, exact.edges, atol=0.03, rtol=0)
    listed = exact.log_probs[0, posterior.positions(sampled.graphs, exact.graphs)].exp()
    torch.testing.assert_close(sampled.log_probs[0].exp(), listed, atol=0.01, rtol=0.05)
    assert listed.max() == exact.log_probs.max().exp()


@pytest.mark.parametrize(("n", "edge_prior"), [(2, 0.5), (5, 0.5), (8, 2 / 7), (10, 0.9)])
def test_without_information_every_edge_has_its_prior(n, edge_prior):
    prior = GraphPrior.of(n, edge_prior)
    edges = weigh_graphs([likelihoods(n, error=1e6)] * 2, prior).edges.mean(0)
    pairs = ~torch.eye(n, dtype=torch.bool)
    assert prior_links(prior)[pairs].tolist() == pytest.approx([edge_prior] * (n * n - n))
    torch.testing.assert_close(
        (edges + edges.T)[pairs], prior_links(prior)[pairs], atol=1e-4 if n <= 5 else 0.02, rtol=0
    )


def test_a_latent_may_have_any_number_of_parents():
    weights = torch.zeros(9, 9).double().index_fill(0, torch.tensor(8), 1).fill_diagonal_(0).flatten()
    precision = 1e4 * torch.eye(81).double()[None]
    found = weigh_graphs([Quadratic(weights[:1], precision @ weights, precision)], GraphPrior.of(9))
    assert torch.equal(found.graphs[found.log_probs[0].argmax()], weights.view(9, 9).T > 0)
    assert found.edges[0, :8, 8].min() > 0.99
