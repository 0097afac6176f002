"""Draws of the mechanisms, from the approximation that weighed the graphs."""

from dataclasses import replace

import torch
from torch import Tensor

from ..._model.confounding import correlations
from ..laplace.approximation import Approximation
from ..layout import Layout
from ..moments import Moments
from ..program import MechanismDraws
from ..space import WEIGHTS
from .evidence import Evidence
from .gibbs import Samples, draw_coefficients

DRAWS_AT_ONCE = 250  # bounds the memory of all environments' parameters
UNDRAWN = (
    "unmixing",
    "residual",
    "code_error",
    "curves",
    "drift",
    "offsets",
    "escapes",
)  # too many to keep draws of


def draw_mechanisms(
    found: Approximation, evidence: Evidence, samples: Samples, layout: Layout, mean: Tensor, spread: Tensor
) -> MechanismDraws:
    """One for each sampled graph, for latents with this (n,) mean and signed spread in the reference rows.

    The draws of a target's law are NaN where the layout has that target, and the hypothesis that was drawn has not.
    """
    space, drawn = found.laplace.saturated.space, draw_coefficients(evidence, samples)
    names, parts, places = [name for name in space.shapes if name not in UNDRAWN], [], []
    for choice in samples.choice.unique().tolist():
        laplace, prior = found.hypotheses[choice]
        marginal = laplace.marginal(prior)
        for part in (samples.choice == choice).nonzero()[:, 0].split(DRAWS_AT_ONCE):
            shared, own = marginal.complete(
                evidence.complete(drawn[part], choice, space.coefficients), random=True
            )
            values = space.values(shared + prior.means[0], own + prior.means[1])
            targets = laplace.saturated.layout.targets.expand(len(part), -1, -1)
            parts.append({name: values[name] for name in names} | {"target": targets})
            places.append(part)
    order = torch.cat(places).argsort()
    sites = {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}

    weights, targets = sites.pop(WEIGHTS)[..., :-1], sites.pop("target")
    curves = drawn[:, len(evidence.prior.singles) :].view(
        len(drawn), len(evidence.terms), evidence.terms.size
    )
    means = sites.pop("intervened_mean")[:, :, 0].where(targets, 0)
    scales = sites.pop("intervened_precision")[:, :, 0].rsqrt().where(targets, 1)
    sizes, confounding = found.laplace.saturated.codes.sizes, sites.get("confounding")
    own_mean, own_spread = _reference(weights, means, scales, confounding, targets, sizes, layout)
    scale = spread / own_spread
    shift = mean - scale * own_mean
    weights = weights * scale[..., None] / scale[:, None]
    further = {name: value for name, value in sites.items() if name not in space.plated}
    if confounding is not None:
        further["confounding"] = confounding * torch.combinations(spread.sign()).prod(1)
    draws = MechanismDraws(
        samples.graphs,
        weights.mT,
        evidence.terms.by_edge(curves) * samples.graphs,
        shift - (weights * shift[:, None]).sum(-1),
        scale.abs(),
        (means * scale[:, None] + shift[:, None]).where(targets, torch.nan)[:, layout.targets],
        (scales * scale[:, None].abs()).where(targets, torch.nan)[:, layout.targets],
        further,
    )
    return replace(MechanismDraws.combined([draws], lambda each: each[0].float()), edges=samples.graphs)


def join_draws(
    modes: list[MechanismDraws], latents: Moments, targets: Tensor, drawn: Tensor
) -> MechanismDraws:
    """All modes' draws, for latents with these moments. ``drawn`` is the part of the (E, n) targets that they cover.

    A smooth stretch of a latent moves its mean under an intervention, and the rows hardly fix that stretch. So the
    first mode's draws are centred on the latents that are reported. The others keep their distance from it.
    """
    joined = MechanismDraws.combined(modes, lambda each: torch.stack(each).cpu())
    (mean, covariance), rows = (
        (x[0] for x in latents.gaussians()),
        latents.scatter[0, :, -1, -1:].expand_as(targets),
    )
    each = mean[..., 0], covariance.diagonal(dim1=1, dim2=2).sqrt(), rows
    (mean, scale, rows), own = (x[targets].float().cpu() for x in each), drawn[targets].cpu()
    means, scales = (x.expand(*joined.intercept.shape[:2], -1).clone() for x in (mean, scale))
    # A target that has no draws gets the error of its own moments.
    means += scale * torch.randn_like(means) / rows.sqrt()
    scales *= (torch.randn_like(means) / (2 * rows).sqrt()).exp()
    centred = joined.intervened_mean + mean[own] - joined.intervened_mean[0].nanmean(0)
    means[..., own] = centred.where(centred.isfinite(), means[..., own])
    scales[..., own] = joined.intervened_scale.where(centred.isfinite(), scales[..., own])
    return replace(joined, intervened_mean=means, intervened_scale=scales)


def _reference(
    weights: Tensor,
    means: Tensor,
    scales: Tensor,
    confounding: Tensor | None,
    targets: Tensor,
    sizes: Tensor,
    layout: Layout,
) -> tuple[Tensor, Tensor]:
    """Draws of the latents' mean and standard deviation over the reference rows, which are a finite sample."""
    places = range(len(sizes)) if layout.observational is None else [layout.observational]
    first, second, total = (
        torch.zeros_like(means[:, 0]),
        torch.zeros_like(means[:, 0]),
        sizes[list(places)].sum(),
    )
    for e in places:
        effects = (torch.eye(layout.n).to(weights) - weights * ~targets[:, e, :, None]).inverse()
        errors = torch.randn(2, *first.shape).to(first) / sizes[e].sqrt()
        centre = (effects @ (means[:, e] + scales[:, e] * errors[0])[..., None])[..., 0]
        paths = effects * (scales[:, e] * (errors[1] / 2**0.5).exp())[:, None]
        shared = paths if confounding is None else paths @ correlations(confounding, targets[:, e])
        variance = (paths * shared).sum(-1)
        first, second = (
            first + centre * sizes[e] / total,
            second + (centre.square() + variance) * sizes[e] / total,
        )
    return first, (second - first.square()).sqrt()
