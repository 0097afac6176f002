"""Whether any rows escape their interventions. Half of the prior is on none, except in a screen."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..._model.escapes import ESCAPE_MEAN, ESCAPE_SCALE, log_odds_of
from ..._model.graphs import MAX_FULL
from .expansion import Laplace

ROWS, STEPS = 6000, 40  # budgets of a first look, by EM
ROW_TOLERANCE = 0.0015  # nats a row, which any mixture can gain from a flow's error in a target's law
RARE = -2.0  # the low end of the prior, a share of 2%. Fewer such rows are outliers or errors of the flow
LEAST_GAIN = 3.0  # a budget: the whole model is fitted with escapes only if they promise so many nats


@torch.no_grad()
def with_escapes(laplace: Laplace) -> Laplace | None:
    """A start for the model in which rows escape. None if it is that already, or if the latents show no sign of it."""
    point, targets = laplace.point, laplace.model.targets
    if point.escapes.numel() or len(point.weights) > MAX_FULL:
        return None
    interventions, escapes, gain = point.interventions.clone(), point.offsets[:, :1] * 0, 0.0
    for e, z in laplace.model.sample(point, ROWS):
        if targets[e].any():
            residuals = z - z @ point.weights.T
            if point.curves.any():
                residuals = laplace.model.terms.to_noise(residuals, z, point.curves, targets[e] & False)[0]
            usual = _normal(residuals, 0, 1 + point.error_variances)[:, targets[e]].sum(1)
            own, escapes[e], interventions[e, targets[e]] = _mixture(z[:, targets[e]], usual)
            gain += max(0, own - ROW_TOLERANCE * len(z)) if escapes[e] > RARE else 0
    if gain < LEAST_GAIN:
        return None
    prior = replace(laplace.prior, mean=replace(laplace.prior.mean, escapes=0 * escapes))
    return Laplace.at(laplace.model, prior, replace(point, interventions=interventions, escapes=escapes))


def _mixture(values: Tensor, usual: Tensor) -> tuple[float, Tensor, Tensor]:
    """For (rows, S) targets and each row's usual log-density: the gain, the escapes, and the (S, 2) intervention."""
    single, escapes = _normal(values, values.mean(0), values.var(0)).sum(), usual.new_zeros(())
    perturbed = (_normal(values, values.mean(0), values.var(0)).sum(1) - usual - ESCAPE_MEAN).sigmoid()
    for _ in range(STEPS):
        mean = perturbed @ values / perturbed.sum()
        variance = (perturbed @ (values - mean).square() + 1) / (perturbed.sum() + 1)
        escapes = ((1 - perturbed).mean().logit(1 / len(values)) - ESCAPE_MEAN) / ESCAPE_SCALE
        changed = _normal(values, mean, variance).sum(1) + logsigmoid(-log_odds_of(escapes))
        total = changed.logaddexp(usual + logsigmoid(log_odds_of(escapes)))
        perturbed = (changed - total).exp()
    gain = total.sum() - single - escapes.square() / 2
    return float(gain), escapes, torch.stack([-variance.log() / 2, mean * variance.rsqrt()], 1)


def _normal(values: Tensor, mean: Tensor | float, variance: Tensor) -> Tensor:
    """The log-density, but for its constant."""
    return -((values - mean).square() / variance + variance.log()) / 2
