"""The Laplace approximation at a restart's estimate, and the posterior over targets that goes with it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.drift import freedom_of
from ..._model.flow import Flow
from ..._model.residual import amplitude_scales, random_frequencies
from ..._model.terms import Terms
from ..estimate import Estimate
from ..initialise.matching import marginals, standardising
from ..layout import Layout
from ..moments import Moments
from ..rows import Rows
from ..target_evidence import weigh_targets
from .approximation import Approximation
from .escapes import with_escapes
from .expansion import STEPS, Laplace
from .parameters import Parameters
from .prior import Prior
from .saturated import Saturated
from .terms import with_candidates, with_terms, without_cycles

TERM_ROWS = 24_000  # a budget
STEPPED_ROWS = 1_500_000  # likewise: rows times Gauss-Newton steps, for the mixing that is kept
MOST_INFLATION = 30.0  # that of a few thousand t₃ values, as a sample's kurtosis is finite


def approximate(
    estimate: Estimate, restart: int, codes: Rows, amplitudes: Tensor | None = None, rounds: int = 1
) -> Approximation:
    """Give the restart's mixing a residual layer, and expand around the mode.

    That is done again, up to ``rounds`` times in all, with any further terms or offsets that are called for.
    The layer may move each latent by its spread. Drawn codes come with the (n,) shares of that which the instruments
    leave in doubt, and have no offsets.
    """
    point, layout = estimate.points[restart], estimate.layout
    movable = layout.movable & (amplitudes is None)
    flow, terms = estimate.flow_of(restart), estimate.terms_of(restart)
    laplace = affine_laplace(codes, flow, point, terms, layout, movable, estimate.offset_scale)
    spreads = spreads_of(laplace)
    frequencies = random_frequencies(point.residual / spreads[:, None])
    scales = amplitude_scales(spreads if amplitudes is None else amplitudes * spreads, len(frequencies))
    laplace = with_cosines(laplace, frequencies, scales)
    for left in range(rounds - 1, -1, -1):
        mode = without_cycles(laplace, layout.graph_prior.required).climbed()
        found = Approximation.of(with_candidates(mode, estimate.allowed))
        if escaping := with_escapes(mode):
            rival = Approximation.of(with_candidates(escaping.climbed(), estimate.allowed))
            found = max(found, rival, key=lambda each: float(each.evidence.logsumexp(0)))
        wide, offsets = found.laplace, max(found.best.offsets, laplace.prior.offsets)
        tried = wide.model.terms.same(laplace.model.terms).any(1)
        if not left or ((tried >= found.probable).all() and offsets == laplace.prior.offsets):
            break
        laplace = with_terms(wide, wide.model.terms[(wide.prior.curves > 0) | found.probable], free=True)
        laplace = replace(laplace, prior=replace(laplace.prior, offsets=offsets))
    return found


def affine_laplace(
    codes: Rows,
    flow: Flow,
    point: Parameters,
    terms: Terms,
    layout: Layout,
    movable: Tensor,
    offsets: float = 0.0,
) -> Laplace:
    """At a point whose residual layer is affine, with no drift and this scale of the offsets."""
    head, allowed = point.residual, torch.as_tensor(~layout.graph_prior.forbidden.T)
    zero = point.like(*map(torch.zeros_like, point.flat()))
    tails = point.tails if point.noise.numel() else zero.tails
    prior = Prior(
        mean=replace(zero, residual=head, noise=point.noise, tails=tails),
        targets=layout.targets,
        # One normal stands for the weights' prior. As that has heavy tails, a large weight gets a scale of its size.
        edges=(1 + point.weights.square()).sqrt() * allowed.to(head),
        curves=(1 + point.curves.square().mean(1)).sqrt(),
        cosines=head[:, :0],
        movable=movable,
        factors=torch.ones_like(point.tails),
        excess=torch.ones_like(point.drift),
        offsets=offsets,
    )
    model = Saturated(codes, flow, head[:0], layout.targets, head[:, :-1], terms)
    return standardised(Laplace.at(model, prior, point))


def standardised(laplace: Laplace) -> Laplace:
    """The scale of a latent moves as its mechanism is fitted. Any that no term reads yet gets new units."""
    model, terms = laplace.model, laplace.model.terms
    units = torch.where(terms.parents.any(0), terms.units, standardising(model.scatter(laplace.point)))
    return Laplace.at(replace(model, terms=replace(terms, units=units)), laplace.prior, laplace.point)


def spreads_of(laplace: Laplace) -> Tensor:
    """The measured latents' standard deviations over all rows."""
    scatter = laplace.model.scatter(laplace.point).sum(0)
    return Moments(scatter, scatter.new_zeros(())).gaussians()[1].diagonal().sqrt()


def with_cosines(laplace: Laplace, frequencies: Tensor, scales: Tensor, final: bool = False) -> Laplace:
    """Add cosines to an affine residual layer, with weights of 0 and these (n, K) prior scales."""

    def widened(point: Parameters) -> Parameters:
        return replace(point, residual=pad(point.residual, (0, len(frequencies))))

    prior = replace(laplace.prior, mean=widened(laplace.prior.mean), cosines=scales)
    model = replace(laplace.model, frequencies=frequencies, first=laplace.point.residual[:, :-1])
    return Laplace.at(model, prior, widened(laplace.point), final)


def under_graph(found: Approximation, graph: Tensor, terms: Terms, codes: Rows) -> Laplace:
    """At the mode of the model that has only these edges and terms, and the most probable scale of the offsets.

    It is fitted to ``codes``, of which ``found`` may have taken only some.
    """
    laplace = found.laplace
    if not terms.same(laplace.model.terms).any(1).all():
        laplace = with_terms(laplace, replace(terms, units=laplace.model.terms.units), free=True)
    kept = laplace.model.terms.same(terms).any(1)
    edges, curves = laplace.prior.edges * graph.T, laplace.prior.curves.clamp(min=1) * kept
    prior = replace(laplace.prior, edges=edges, curves=curves, offsets=found.best.offsets)
    point, eye = prior.allowing(laplace.point), torch.eye(len(graph)).to(prior.edges)
    # One start keeps the noise terms as they are, and the other is the approximation's own answer.
    affine, cosines = point.residual.tensor_split([len(eye) + 1], 1)
    change = torch.linalg.solve(eye - point.weights, eye - laplace.point.weights)
    point = replace(point, residual=torch.cat([change @ affine, cosines], 1))
    before = Moments(laplace.model.scatter(laplace.point)[None], eye.new_zeros(1))
    latents = before.after(pad(change, (0, 1))[None])
    starts = replace(point, interventions=marginals(latents)), laplace.mean(prior)
    own = laplace.model.terms[kept].under(graph)
    fits = (with_terms(Laplace.at(laplace.model, prior, start), own) for start in starts)
    best = max(fits, key=lambda fit: fit.model.log_likelihood(fit.point) + fit.prior.log_prob(fit.point))
    if len(codes.values) > len(best.model.codes.values):
        best = best.climbed(2 * STEPS)
        best = Laplace.at(best.model.of_rows(codes), best.prior, best.point)
    return best.climbed(max(2, min(2 * STEPS, STEPPED_ROWS // len(codes.values))))


def target_posterior(found: Approximation, layout: Layout) -> Tensor:
    """(E, T) log-probabilities of the candidates under the saturated model, given the latents and usual mechanisms.

    Heavy tails make the variance of an environment's moments c / N, and a drift of scale s adds s². So they hold the
    information of N / (c + N s²) normal rows.
    """
    point = found.laplace.point
    # This is (kurtosis − 1) / 2, roughly, where that is finite.
    inflation = (1 + 30 / (freedom_of(point.tails).min() - 2) ** 2).clamp(max=MOST_INFLATION)
    scatter, drift = found.laplace.model.scatter(point), found.best.drift * found.best.factors
    scatter = scatter / (inflation + scatter[:, -1:, -1:] * drift.square().mean())
    return weigh_targets(scatter, point.weights, layout, _in_terms(found.laplace))


def _in_terms(laplace: Laplace) -> Tensor:
    """(E, n): what the further terms add to a row's log-density if a latent is a target, less what they add if not."""
    model, point, gains = laplace.model, laplace.point, torch.zeros_like(laplace.point.offsets)

    def gain(residual: Tensor, z: Tensor, targeted: bool) -> Tensor:
        noise, log_slope, _ = model.terms.to_noise(
            residual, z, point.curves, model.targets[0] & False | targeted
        )
        return (log_slope - noise.square() / 2).mean(0)

    for e, z in model.sample(point, TERM_ROWS) if point.curves.any() else ():
        spread, usual = z.std(0), z - z @ point.weights.T
        own = torch.stack([-spread.log(), z.mean(0) / spread], -1)
        log_slope, mean = torch.where(model.targets[e, :, None], point.interventions[e], own).T
        changed = gain(log_slope.exp() * z - mean, z, True) + log_slope + spread.log() + 0.5
        gains[e] = changed.clamp(min=0) - gain(usual, z, False) - usual.square().mean(0) / 2
    return gains
