"""From the approximations and the graphs' posterior to the Pyro model and guides that a posterior keeps."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._model.graphs import MAX_LISTED
from .._model.guide import Guide
from .._model.mixing import Mixing
from .._model.observation import Observation
from .._model.program import Model
from .._model.sites import FittedValues
from .._model.terms import Terms
from .agreement import correlations
from .experiments import Approximated, Experiments
from .graphs.draws import draw_mechanisms, join_draws
from .graphs.evidence import Evidence
from .graphs.posterior import DRAWS, GraphPosterior, prior_links
from .graphs.soft import causal_graphs, with_prior_weights
from .laplace.approximation import Approximation
from .laplace.at_mode import under_graph
from .laplace.expansion import Laplace
from .layout import Layout
from .mechanisms import fitted_mechanisms, gain_over_linear
from .moments import Moments
from .program import NEGLIGIBLE, MechanismDraws, Program, behind, likely_targets, pool
from .request import Request, Result
from .rows import Rows
from .space import CURVES, GIVEN, WEIGHTS
from .stacking import as_chains
from .traces import prior_sites, single

# The sites of the saturated model that the fitted one has in its guide, or not at all.
UNFITTED = (*GIVEN, WEIGHTS, CURVES, "intervened_mean", "intervened_precision", "code_error")
KEPT_VALUES = 1 << 22  # a budget: graphs times environments times latents, for which a guide has parameters


@torch.no_grad()
def assemble(
    given: Approximated, evidence: list[Evidence], changes: GraphPosterior, request: Request
) -> Result:
    """All graphs share the mixing of ``given.kept``, at its mode under a graph that both it and the pool favour.

    A graph that only other modes hold would bend that mixing to latents that are not its own.
    """
    layout, modes, interventions = given.layout, given.modes, request.interventions
    prior, shares = (
        request.graph_prior(layout),
        as_chains(given.weights, request.effort.given(layout.n).chains),
    )
    found = changes if interventions.cuts else causal_graphs(changes, layout.graph_prior, prior)
    targets = _mixed(
        shares, torch.stack([given.targets(k, each) for k, each in enumerate(changes.hypotheses)])
    )
    chains = replace(
        found, log_probs=_mixed(shares, found.log_probs), edges=torch.tensordot(shares, found.edges, 1)
    )
    graphs, log_probs, edges = _worth_keeping(chains, KEPT_VALUES // layout.targets.numel())
    acting = interventions.acting(graphs)
    shaping = interventions.acting(found.graphs[(found.log_probs[0] + pool(chains.log_probs)).argmax()])
    peak = under_graph(given.kept, shaping, _probable_terms(modes, shaping), given.training)
    experiments = given.experiments(peak, -pool(targets)[:, 0].expm1())
    mixing, head = _standardised(peak, given, experiments.codes)
    latents = Moments(experiments.scatter[None], head.new_zeros(1)).after(head[None])

    candidates, target_logits = likely_targets(targets, layout.choice)
    family, mechanisms = fitted_mechanisms(
        peak, head, acting, request.mechanisms, experiments.scatter, layout.targets, given.panel
    )
    observation, escapes = behind(experiments.reduction, mixing), experiments.escapes is not None
    model = layout.model._with_departures(graphs, layout.candidates[candidates], family, observation, escapes)
    model._interventions, model._signs = interventions, head.diagonal().sign()
    model.to("cpu", torch.float64)
    model._log_prior = torch.as_tensor(prior.of_graphs(graphs.cpu().numpy()))
    model._fitted = mixing.fitted = _fitted_values(model, mixing, peak, given, experiments)
    guides = tuple(Guide(model, mechanisms) for _ in shares)
    for guide, own_graphs, own_targets in zip(guides, log_probs, target_logits, strict=True):
        guide.graph_logits, guide.target_logits = own_graphs.cpu(), own_targets.cpu()

    panel, alike = (
        layout.of_some(given.panel),
        correlations([peak, *(own.laplace for own in modes)], given.codes),
    )
    signs = torch.where(alike[0, 1:] < 0, -1, 1) * head.diagonal().sign()
    mean, covariance = layout.reference(latents)
    draws = [
        draw_mechanisms(own, weighed, samples, panel, mean[0, :, 0], sign * covariance[0].diagonal().sqrt())
        for own, weighed, samples, sign in zip(modes, evidence, changes.samples, signs, strict=True)
    ]
    joined = join_draws(draws, latents, layout.targets, given.spread(panel.targets))
    joined = _in_chains(joined if interventions.cuts else with_prior_weights(joined, found), shares.cpu())
    program = Program.of(model, guides, edges.cpu(), prior_links(prior), joined)
    agreement = (shares @ alike[1, 1:].abs()).amin(0).tolist()
    likeliest = pool(targets).argmax(1)
    # A screen is also fitted with latents that its experiments may well not have.
    settled = bool(((likeliest == layout.choice) | ~layout.candidates[likeliest].any(1)).all())
    return Result(
        program,
        layout,
        experiments.outliers,
        experiments.perturbed,
        settled,
        agreement,
        gain_over_linear(peak),
    )


def _mixed(shares: Tensor, log_probs: Tensor) -> Tensor:
    """Each chain's log-probabilities, from its (chains, M) shares of the modes' own."""
    return (shares.log().view(*shares.shape, *[1] * (log_probs.dim() - 1)) + log_probs).logsumexp(1)


def _in_chains(draws: MechanismDraws, shares: Tensor) -> MechanismDraws:
    """Each chain takes its shares of the modes' draws, in a random order."""
    places = (torch.randperm(DRAWS).double() + 0.5) / DRAWS
    modes = (shares.cumsum(1)[:, None, :-1] < places[:, None]).sum(-1)
    # Two chains that share a mode need other draws than each other's at each place.
    index = torch.stack([torch.randperm(DRAWS) for _ in shares])
    return MechanismDraws.combined([draws], lambda each: each[0][modes, index])


def without_latents(layout: Layout, experiments: Experiments, chains: int) -> Result:
    """The one graph is empty, and no environment has a target."""
    model = layout.model(
        0,
        graphs=np.zeros((1, 0, 0)),
        targets=layout.targets.cpu(),
        mixing=behind(experiments.reduction, Observation(0)),
    )
    assert experiments.escapes is not None
    model._escapes, model._fitted = True, FittedValues(own={"escapes": experiments.escapes})
    model.to("cpu", torch.float64)
    guide = Guide(model, model._mechanisms.guide(1, len(layout.choice)).double())
    edges = model._log_prior.new_zeros(chains, 0, 0)
    program = Program.of(model, (guide,) * chains, edges, edges[0])
    return Result(program, layout, experiments.outliers, experiments.perturbed, True, [], 0.0)


def _probable_terms(modes: list[Approximation], graph: Tensor) -> Terms:
    """Those of the first mode. If another needs none, they are the error of one flow and no trait of the rows."""
    probable = [each.probable_in(graph) for each in modes]
    return modes[0].laplace.saturated.terms[probable[0] & all(each.any() for each in probable)]


def _worth_keeping(found: GraphPosterior, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The graphs, the most probable first; and each chain's log-probabilities of them, and edge probabilities."""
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


def _standardised(peak: Laplace, given: Approximated, codes: Rows) -> tuple[Mixing, Tensor]:
    """The mixing of latents that follow the convention, and the (n, n + 1) map to those latents.

    Each has mean 0 and variance 1 in the reference rows among these, and is signed so that its anchor raises it.
    """
    saturated, layout, n, environment = peak.saturated, given.layout, given.layout.n, codes.environment
    layer, flow = (
        saturated.mixing.given(single(peak.values)).layer(codes.values),
        deepcopy(saturated.flow).double(),
    )
    cosines = layer.gain @ layer.weights if len(layer.frequencies) else layer.weights
    weights = torch.cat([layer.affine, cosines], 1).double()

    def mixing(weights: Tensor, scales: Tensor) -> Mixing:
        affine, own = weights[:, : n + 1], {"offsets": given.spread(peak.values["offsets"])}
        fitted = FittedValues({"unmixing": affine, "residual": weights[:, n + 1 :]}, own)
        return Mixing(flow, affine, saturated.frequencies, scales, layout.movable, fitted)

    z = (
        mixing(weights, saturated.scales)
        .unmix(codes.values[None].double(), environment[0], environment)[0]
        .view(-1, n)
    )
    reference = z if layout.observational is None else z[environment == layout.observational]
    mean, spread = reference.mean(0), reference.std(0, correction=0)
    signs = torch.where(((z - mean) * (environment[:, None] == layout.anchors)).sum(0) < 0, -1, 1).to(z)
    scale = (signs.abs() if saturated.terms.lasting else signs) / spread  # a user's formula can't be mirrored
    weights = weights * scale[:, None]
    weights[:, n] -= scale * mean
    return mixing(weights, saturated.scales / spread[:, None]), torch.cat(
        [scale.diag(), -(scale * mean)[:, None]], 1
    )


def _fitted_values(
    model: Model, mixing: Mixing, peak: Laplace, given: Approximated, experiments: Experiments
) -> FittedValues:
    """Of all sites but the mechanisms'. Environments beyond the panel take the centres of their priors."""
    kept, plated = given.kept, peak.saturated.space.plated
    values = (
        peak.values
        | {"drift": kept.laplace.mean(kept.best)["drift"]}
        | {name: mixing.sites[name] for name in ("unmixing", "residual")}
    )
    values = {name: value.cpu() for name, value in values.items() if name not in UNFITTED}
    shared = {name: value for name, value in values.items() if name not in plated}
    centres, panel = prior_sites(model, shared), given.panel.cpu()
    own = {
        name: centres[name]["value"].to(values[name]).index_copy(0, panel, values[name])
        for name in values
        if name in plated
    }
    return FittedValues(
        shared, own | ({} if experiments.escapes is None else {"escapes": experiments.escapes.cpu()})
    )
