"""From the approximations and the graphs' posterior to the Pyro model and guides that a posterior keeps."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from .._model.drift import Drift
from .._model.escapes import Escapes
from .._model.flow import through
from .._model.graphs import MAX_LISTED
from .._model.mixing import Mixing
from .._model.observation import Observation
from .._model.program import Guide, Model
from .._model.residual import Residual
from .._model.terms import Terms
from .experiments import Approximated, Experiments
from .graphs.draws import draw_mechanisms, join_draws
from .graphs.evidence import Evidence
from .graphs.posterior import GraphPosterior, prior_links
from .graphs.soft import causal_graphs, with_prior_weights
from .laplace.approximation import Approximation
from .laplace.expansion import Laplace
from .laplace.restarts import under_graph
from .layout import Layout
from .mechanisms import fitted_mechanisms, gain_over_linear
from .moments import Moments
from .program import NEGLIGIBLE, Program, behind, likely_targets, pool
from .request import Request, Result
from .rows import Rows

KEPT_VALUES = 1 << 22  # a budget: graphs times environments times latents, for which a guide has parameters
COMPARED_ROWS = 8192  # a budget: on these the restarts' latents are correlated, with an error of about 0.01


@torch.no_grad()
def assemble(
    given: Approximated, evidence: list[Evidence], changes: GraphPosterior, request: Request
) -> Result:
    """All graphs share the mixing of ``given.kept``, at its mode under the most probable graph."""
    layout, kept, restarts, panel = (
        given.layout,
        given.kept,
        given.restarts,
        given.layout.of_some(given.panel),
    )
    interventions, prior = request.interventions, request.graph_prior(layout)
    found = changes if interventions.cuts else causal_graphs(changes, layout.graph_prior, prior)
    graphs, log_probs, edges = _worth_keeping(found, KEPT_VALUES // layout.targets.numel())
    acting = interventions.acting(graphs)
    mode = under_graph(kept, acting[0], _probable_terms(restarts, acting[0]), given.training)
    experiments = given.experiments(mode)
    mixing, drift, head = _standardised(mode, given, experiments.codes)
    latents = Moments(experiments.scatter[None], head.new_zeros(1)).after(head[None])

    candidates, target_logits = likely_targets(given.targets, layout.choice)
    observation = behind(experiments.reduction, mixing)
    model = Model(
        layout.n, graphs=graphs.cpu(), targets=layout.candidates[candidates].cpu(), mixing=observation
    )
    model._mechanisms, mechanisms = fitted_mechanisms(
        mode, head, acting, request.mechanisms, latents, layout.targets, given.panel
    )
    model._drift, model._interventions = drift, interventions
    model._escapes = Escapes(experiments.escapes[None]) if experiments.escapes.numel() else None
    model.to("cpu", torch.float64)
    model._log_prior = torch.as_tensor(prior.of_graphs(graphs.cpu().numpy()))
    guides = tuple(Guide(model, mechanisms) for _ in restarts)
    for guide, own_graphs, own_targets in zip(guides, log_probs, target_logits, strict=True):
        guide.graph_logits, guide.target_logits = own_graphs.cpu(), own_targets.cpu()

    sample = given.codes.sample(COMPARED_ROWS)
    shown, each = _ranks(mode, sample), torch.stack([_ranks(own.laplace, sample) for own in restarts])
    signs = torch.where((each * shown).sum((1, 2)) < 0, -1, 1) * head.diagonal().sign()
    mean, covariance = layout.reference(latents)
    spreads = signs * covariance[0].diagonal().sqrt()
    draws = [
        draw_mechanisms(own, weighed, samples, panel, mean[0, :, 0], spread)
        for own, weighed, samples, spread in zip(restarts, evidence, changes.samples, spreads, strict=True)
    ]
    joined = join_draws(draws, latents, layout.targets, given.spread(panel.targets))
    joined = joined if interventions.cuts else with_prior_weights(joined, found)
    program = Program.of(model, guides, edges.cpu(), prior_links(prior), joined)
    agreement = torch.cosine_similarity(each[:1], each[1:], 2).mean(1).abs().amin(0).tolist()
    settled = torch.equal(pool(given.targets).argmax(1), layout.choice)
    return Result(
        program,
        layout,
        experiments.outliers,
        experiments.perturbed,
        settled,
        agreement,
        gain_over_linear(mode),
    )


def without_latents(layout: Layout, experiments: Experiments, restarts: int) -> Result:
    """The one graph is empty, and no environment has a target."""
    model = Model(
        0,
        graphs=np.zeros((1, 0, 0)),
        targets=layout.targets.cpu(),
        mixing=behind(experiments.reduction, Observation(0)),
    )
    model._escapes = Escapes(experiments.escapes[None])
    model.to("cpu", torch.float64)
    guide = Guide(model, model._mechanisms.guide(1, len(layout.choice)).double())
    edges = model._log_prior.new_zeros(restarts, 0, 0)
    program = Program.of(model, (guide,) * restarts, edges, edges[0])
    return Result(program, layout, experiments.outliers, experiments.perturbed, True, [], 0.0)


def _probable_terms(restarts: list[Approximation], graph: Tensor) -> Terms:
    """Those of the first restart. If another needs none, they are the error of one flow and no trait of the rows."""
    probable = [each.probable_in(graph) for each in restarts]
    return restarts[0].laplace.model.terms[probable[0] & all(each.any() for each in probable)]


def _worth_keeping(found: GraphPosterior, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The graphs, the most probable first; and each restart's log-probabilities of them, and edge probabilities."""
    pooled, order = pool(found.log_probs).sort(descending=True, stable=True)
    order = order[(pooled - pooled[0]).exp() > NEGLIGIBLE]
    whole, order = len(order) <= most, order[:most]
    graphs, log_probs = (
        found.graphs[order],
        found.log_probs[:, order].clamp(min=torch.finfo(pooled.dtype).min),
    )
    if graphs.shape[-1] > MAX_LISTED or not whole:
        return graphs, log_probs, found.edges
    return graphs, log_probs.log_softmax(1), torch.tensordot(log_probs.softmax(1), graphs.to(log_probs), 1)


def _standardised(mode: Laplace, given: Approximated, codes: Rows) -> tuple[Mixing, Drift, Tensor]:
    """The mixing and the drift, for latents that follow the convention; and the (n, n + 1) map to those latents.

    Each has mean 0 and variance 1 in the reference rows among these, and is signed so that its anchor raises it.
    """
    point, best, layout, n = mode.point, given.kept, given.layout, given.layout.n
    mixing = Mixing(
        deepcopy(mode.model.flow), mode.model.weights(point)[None], mode.model.frequencies, layout.movable
    ).double()
    mixing.set(mode.prior.offsets, given.spread(point.offsets)[None], point.outliers[None])
    z = mixing.unmix(codes.values[None].double(), codes.environment.new_zeros(()), codes.environment)[0][0]
    environment = codes.environment
    reference = z if layout.observational is None else z[environment == layout.observational]
    mean, spread = reference.mean(0), reference.std(0, correction=0)
    signs = torch.where(((z - mean) * (environment[:, None] == layout.anchors)).sum(0) < 0, -1, 1).to(z)
    signs = signs.abs() if mode.model.terms.lasting else signs  # a user's formula can't be mirrored
    scale = signs / spread
    mixing.weights.mul_(scale[:, None])
    mixing.weights[0, :, n] -= scale * mean
    mixing.scales = mode.prior.cosines / spread[:, None]

    drift, maps = Drift(1, len(layout.targets), n).to(z), best.laplace.mean(best.best).drift
    maps = signs[:, None] * maps * torch.cat([signs, signs.new_ones(1)])
    drift.set(best.best.drift, best.best.factors, given.spread(maps)[None], point.tails[None])
    return mixing, drift, torch.cat([scale.diag(), -(scale * mean)[:, None]], 1)


def _ranks(laplace: Laplace, codes: Tensor) -> Tensor:
    """Centred ranks of the latents of (E, rows, n) codes within environments, as any fit tells those apart."""
    y = through(laplace.model.flow, (codes - laplace.point.offsets[:, None]).to(codes))[0]
    z = Residual(laplace.model.weights(laplace.point).to(y), laplace.model.frequencies.to(y), y).latents
    return z.argsort(1).argsort(1).double() - (z.shape[1] - 1) / 2
