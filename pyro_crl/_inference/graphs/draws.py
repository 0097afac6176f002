"""Draws of the mechanisms, from the approximation that weighed the graphs."""

from dataclasses import replace

import torch
from torch import Tensor

from ..laplace.approximation import Approximation
from ..layout import Layout
from ..moments import Moments
from ..program import MechanismDraws
from .evidence import Evidence
from .gibbs import Samples, draw_coefficients

DRAWS_AT_ONCE = 250  # bounds the memory of all environments' parameters


def draw_mechanisms(
    found: Approximation, evidence: Evidence, samples: Samples, layout: Layout, mean: Tensor, spread: Tensor
) -> MechanismDraws:
    """One for each sampled graph, for latents with this (n,) mean and signed spread in the reference rows."""
    n, targets = layout.n, layout.targets
    drawn = draw_coefficients(evidence, samples)
    curvature = evidence.terms.by_edge(
        drawn[:, n * n :].view(len(drawn), len(evidence.terms), evidence.terms.size)
    )
    interventions = drawn.new_empty(len(drawn), *targets.shape, 2)
    for choice in samples.choice.unique().tolist():
        prior = found.priors[choice]
        marginal = found.laplace.marginal(prior)
        for part in (samples.choice == choice).nonzero()[:, 0].split(DRAWS_AT_ONCE):
            coefficients = evidence.complete(drawn[part], choice, prior.coefficients)
            interventions[part] = prior.point(*marginal.complete(coefficients, random=True)).interventions

    weights, scales = drawn[:, : n * n].view(-1, n, n), (-interventions[..., 0]).exp()
    means = interventions[..., 1] * scales  # 0 and 1, the usual ones, where there is no target
    own_mean, own_spread = _reference(weights, means, scales, found.laplace.model.codes.sizes, layout)
    scale = spread / own_spread
    shift = mean - scale * own_mean
    weights = weights * scale[..., None] / scale[:, None]
    values = (
        weights.mT,
        curvature * samples.graphs,
        shift - (weights * shift[:, None]).sum(-1),
        scale.abs(),
        (means * scale[:, None] + shift[:, None])[:, targets],
        (scales * scale[:, None].abs())[:, targets],
    )
    return MechanismDraws(samples.graphs, *(each.float() for each in values))


def join_draws(
    restarts: list[MechanismDraws], latents: Moments, targets: Tensor, drawn: Tensor
) -> MechanismDraws:
    """All restarts' draws, for latents with these moments. ``drawn`` is the part of the (E, n) targets that they cover.

    A smooth stretch of a latent moves its mean under an intervention, and the rows hardly fix that stretch. So the
    first restart's draws are centred on the latents that are reported. The others keep their distance from it.
    """
    parts = zip(*(vars(draws).values() for draws in restarts), strict=True)
    joined = MechanismDraws(*(torch.stack(each).cpu() for each in parts))
    (mean, covariance), rows = (
        (x[0] for x in latents.gaussians()),
        latents.scatter[0, :, -1, -1:].expand_as(targets),
    )
    each = mean[..., 0], covariance.diagonal(dim1=1, dim2=2).sqrt(), rows
    (mean, scale, rows), own = (x[targets].float().cpu() for x in each), drawn[targets].cpu()
    means, scales = (x.expand(*joined.intercept.shape[:2], -1).clone() for x in (mean, scale))
    if not own.all():  # the others get the error of their own moments
        means += scale * torch.randn_like(means) / rows.sqrt()
        scales *= (torch.randn_like(means) / (2 * rows).sqrt()).exp()
    means[..., own] = joined.intervened_mean + mean[own] - joined.intervened_mean[0].mean(0)
    scales[..., own] = joined.intervened_scale
    return replace(joined, intervened_mean=means, intervened_scale=scales)


def _reference(
    weights: Tensor, means: Tensor, scales: Tensor, sizes: Tensor, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Draws of the latents' mean and standard deviation over the reference rows, which are a finite sample."""
    places = range(len(sizes)) if layout.observational is None else [layout.observational]
    first, second, total = (
        torch.zeros_like(means[:, 0]),
        torch.zeros_like(means[:, 0]),
        sizes[list(places)].sum(),
    )
    for e in places:
        effects = (torch.eye(layout.n).to(weights) - weights * ~layout.targets[e, :, None]).inverse()
        errors = torch.randn(2, *first.shape).to(first) / sizes[e].sqrt()
        centre = (effects @ (means[:, e] + scales[:, e] * errors[0])[..., None])[..., 0]
        variance = (effects.square() @ (scales[:, e].square() * (2**0.5 * errors[1]).exp())[..., None])[
            ..., 0
        ]
        first, second = (
            first + centre * sizes[e] / total,
            second + (centre.square() + variance) * sizes[e] / total,
        )
    return first, (second - first.square()).sqrt()
