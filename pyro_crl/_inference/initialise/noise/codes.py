"""Fit the instruments once for all graphs, and draw each row's code from their guide.

A draw keeps the latents' variances and correlations, which the expected code does not.
"""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from ...._model.noisy import Variational
from ...effort import Stages
from ...layout import Layout
from ...moments import Moments
from ...rows import Rows
from ..targets import cover_targets, find_targets, noise_terms, without_the_unchanged
from .elbo import JITTER, Problem
from .opening import opening
from .prior import NoiseTerms
from .reliability import reliabilities

DISCOUNT = 16.0  # of the rows, in the first search for targets
# Nats a row of one environment, granted to targets that cover all latents that the user asked for.
BENEFIT = 0.2


def fit_codes(
    given: Rows, layout: Layout, n_is_given: bool, stages: Stages
) -> tuple[Variational, Rows, Layout, Tensor]:
    """The fitted model in float64, each row's drawn code, the targets, and the reliability of n directions."""
    model, rows = opening(given, layout.n)
    problem = Problem.of(model, rows)
    problem.imitate(model, stages.opening)
    first = problem.features[:, : layout.n]
    moments = _moments(replace(rows, values=first + JITTER * torch.randn_like(first)))
    # A latent that the codes let go of becomes shared noise for good, so at first they pay less for what they hold.
    problem.ascend(model, NoiseTerms.free(moments), stages.instruments, stages.instruments.max_steps // 4)

    # Free Gaussians can't tell the latents' variance from noise that columns share. The targets can. The signal
    # stays fixed, as it could otherwise meet their constraints by bending between environments that don't overlap.
    model.instruments.linear.requires_grad_(False)
    model.instruments.network.requires_grad_(False)
    moments = _moments(_draw(model, problem)[0])
    found = find_targets(moments, without_the_unchanged(moments, layout, DISCOUNT), DISCOUNT)[0]
    covering = cover_targets(moments, found, DISCOUNT)
    starts = [(found, noise_terms(moments, found, DISCOUNT))]
    if covering is not None:
        starts += [(covering[0], terms) for terms in _covering_starts(moments, covering[0])]
    fits = []
    for each, terms in starts:
        copy, prior = deepcopy(model), NoiseTerms.targeted(moments, each, terms)
        elbo = problem.ascend(copy, prior, stages.noise).mean(1).sum().item()
        fits.append((elbo + BENEFIT * (n_is_given and each is not found), copy, prior, each))
    _, model, prior, found = max(fits, key=lambda fit: fit[0])
    model.requires_grad_(False)

    drawn, doubt = _draw(model, problem)
    return model.double(), drawn, replace(found, log_prior=layout.log_prior), reliabilities(doubt, prior)


def _covering_starts(moments: Moments, layout: Layout) -> list[Tensor]:
    """Maps to the noise terms: from the means and covariances, and if it can be had, from the means alone.

    Shared noise distorts only the covariances, and can hide a latent that is poorly measured.
    """
    starts = [noise_terms(moments, layout, DISCOUNT)]
    if layout.observational is not None and (layout.targets[layout.anchors].sum(1) == 1).all():
        mean, covariance = (x[0] for x in moments.gaussians())
        dual = (mean[layout.anchors] - mean[layout.observational])[..., 0].T.inverse()
        starts.append(dual * (dual @ covariance[layout.observational] * dual).sum(1, keepdim=True).rsqrt())
    return starts


@torch.no_grad()
def _draw(model: Variational, problem: Problem) -> tuple[Rows, Tensor]:
    """The codes, and the guide's mean (n, n) covariance."""
    guide = model.encoder(problem.features, problem.table.environment)
    doubt = torch.einsum("rab,rcb->ac", guide.scale_tril, guide.scale_tril) / len(guide.mean)
    return replace(problem.table, values=guide.sample()), doubt


def _moments(codes: Rows) -> Moments:
    return Moments.of(codes.values.T[None], None, codes)
