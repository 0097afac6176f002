"""Fit the instruments once for all graphs, and draw each row's code from their guide.

A draw keeps the latents' variances and correlations, which the expected code does not.
"""

from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...._model.flow import MarginalFlow
from ...._model.noisy import Variational
from ...effort import Stages
from ...layout import Layout
from ...moments import Moments
from ...rows import Rows
from ..targets import cover_targets, find_targets, noise_terms, without_the_unchanged
from .elbo import JITTER, Problem
from .estimates import Estimates
from .prior import CodePrior, NoiseTerms
from .reliability import reliabilities

# The rows that count as one in the first search for targets, as the first codes are rough.
DESIGN_EFFECT = 16.0
# A threshold: the nats a row of one environment by which targets that cover all the latents that the user asked for
# may trail, and still be chosen.
COVERAGE_BONUS = 0.2
SAMPLE_ROWS = 4096  # a budget: rows that give the first codes' range
CODE_RANGE = 6.5  # of the splines' range of 8, which leaves the codes room to spread


@dataclass(frozen=True)
class NoisyStart:
    """What the fit of the instruments hands on, beside them and the codes.

    Attributes:
        layout: with the targets that they were fitted to.
        flow: from the codes to a linear mix of the latents. None if no latent has straight columns, as a
            full flow then has the network's errors to mend, and no straightness to spoil.
        reliabilities: of n directions.
    """

    layout: Layout
    flow: MarginalFlow | None
    estimates: Estimates
    reliabilities: Tensor


def fit_codes(
    model: Variational, given: Rows, whole: Rows, layout: Layout, n_is_given: bool, stages: Stages
) -> tuple[Variational, Rows, NoisyStart]:
    """The fitted model is in float64, and each row has a drawn code. ``whole`` has the missing values filled."""
    problem = Problem(given, model.encoder.features(model.standardise(whole.values).float()))
    problem.imitate(model, stages.opening)
    first = problem.features[:, : layout.n]
    first_codes = replace(given, values=first + JITTER * torch.randn_like(first))
    # A spare code with a free law can stand in for the columns' bends, and would then be counted as a latent.
    flow = _first_flow(first_codes, layout).requires_grad_(n_is_given)
    # A latent that the codes let go of becomes shared noise for good, so at first they pay less for what they hold.
    free = CodePrior(flow, NoiseTerms.free(_moments(first_codes, flow)))
    problem.ascend(model, free, stages.instruments, stages.instruments.max_steps // 4)

    # Free Gaussians can't tell the latents' variance from noise that columns share. The targets can. The bends
    # stay fixed, as they could otherwise meet those constraints between environments that don't overlap.
    model.instruments.network.requires_grad_(False)
    flow.requires_grad_(False)
    moments = _moments(_draw(model, problem), flow)
    starts, fits = _starts(moments, layout), []
    for each, terms in starts:
        copy, prior = deepcopy(model), CodePrior(flow, NoiseTerms.targeted(moments, each, terms))
        elbo = problem.ascend(copy, prior, stages.noise).mean(1).sum().item()
        fits.append((elbo + COVERAGE_BONUS * (n_is_given and each is not starts[0][0]), copy, prior, each))
    _, model, prior, found = max(fits, key=lambda fit: fit[0])
    model.requires_grad_(False)

    drawn = _draw(model, problem)
    shares = reliabilities(drawn.values, _draw(model, problem).values, prior)
    estimates = Estimates.of(model.double(), given, drawn)
    # Behind straight columns a spline only hides the latent's own law, so there the latent keeps their scale.
    amplitudes = estimates.bends.amplitudes(flow.affine.matrix[0, 0, :, :-1])
    flow.spline.bends.mul_(amplitudes[:, None].square())
    kept = flow if (amplitudes < 1).any() else None
    return model, drawn, NoisyStart(replace(found, log_prior=layout.log_prior), kept, estimates, shares)


@torch.no_grad()
def _first_flow(codes: Rows, layout: Layout) -> MarginalFlow:
    """Along the noise terms that the targets suggest, and scaled to the splines' range."""
    moments = Moments.of(codes.values.T[None], None, codes)
    axes = _starts(moments, layout)[-1][1].float()
    latents = codes.sample(SAMPLE_ROWS).flatten(0, 1) @ axes.T
    low, high = latents.quantile(latents.new_tensor([0.001, 0.999]), 0)
    head = torch.cat([axes, -(low + high)[:, None] / 2], 1)
    flow = MarginalFlow(1, layout.n).to(head)
    flow.affine.matrix.copy_(head * (CODE_RANGE / (high - low))[:, None])
    return flow


def _starts(moments: Moments, layout: Layout) -> list[tuple[Layout, Tensor]]:
    """Targets, with a map to their noise terms: the best, and then any that give every latent an experiment."""
    found = find_targets(moments, without_the_unchanged(moments, layout, DESIGN_EFFECT), DESIGN_EFFECT)[0]
    covering = cover_targets(moments, found, DESIGN_EFFECT)
    starts = [(found, noise_terms(moments, found, DESIGN_EFFECT))]
    if covering is not None:
        starts += [(covering[0], terms) for terms in _covering_starts(moments, covering[0])]
    return starts


def _covering_starts(moments: Moments, layout: Layout) -> list[Tensor]:
    """Maps to the noise terms: from the means and covariances, and if it can be had, from the means alone.

    Shared noise distorts only the covariances, and can hide a latent that is poorly measured.
    """
    starts = [noise_terms(moments, layout, DESIGN_EFFECT)]
    if layout.observational is not None and (layout.targets[layout.anchors].sum(1) == 1).all():
        mean, covariance = (x[0] for x in moments.gaussians())
        dual = (mean[layout.anchors] - mean[layout.observational])[..., 0].T.inverse()
        starts.append(dual * (dual @ covariance[layout.observational] * dual).sum(1, keepdim=True).rsqrt())
    return starts


@torch.no_grad()
def _draw(model: Variational, problem: Problem) -> Rows:
    return replace(problem.rows, values=model.encoder(problem.features, problem.rows.environment).sample())


@torch.no_grad()
def _moments(codes: Rows, flow: MarginalFlow) -> Moments:
    return Moments.of(flow(codes.values.T)[0], None, codes)
