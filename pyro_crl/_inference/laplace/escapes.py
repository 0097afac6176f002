"""A start for the model in which some rows escape their interventions."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..._model.escapes import ESCAPE_MEAN, ESCAPE_SCALE, log_odds_of
from ..._model.graphs import MAX_FULL
from ..._model.saturated import error_variances
from ..space import weights_of
from .expansion import Laplace

ROWS, STEPS = 6000, 40  # budgets of a first look, by EM
ROW_TOLERANCE = 0.0015  # nats a row, which any mixture can gain from a flow's error in a target's law
RARE = -2.0  # the low end of the prior, a share of 2%. Fewer such rows are outliers or errors of the flow
LEAST_GAIN = 3.0  # a budget: the whole model is fitted with escapes only if they promise so many nats


@torch.no_grad()
def with_escapes(laplace: Laplace) -> Laplace | None:
    """A start for the model in which rows escape. None if it is that already, or if the latents show no sign of it."""
    values, layout, terms = laplace.values, laplace.saturated.layout, laplace.saturated.terms
    if laplace.saturated.escapes or layout.n > MAX_FULL:
        return None
    means, precisions = (values[name].clone() for name in ("intervened_mean", "intervened_precision"))
    escapes, gain = torch.zeros_like(means[..., 0]), 0.0
    for e, (z, targeted) in enumerate(zip(laplace.unmixed.sample(ROWS), layout.targets, strict=True)):
        if targeted.any():
            residuals = z - z @ weights_of(values).T
            if values["curves"].any():
                residuals = terms.to_noise(residuals, z, values["curves"], targeted & False)[0]
            usual = _normal(residuals, 0, 1 + error_variances(values))[:, targeted].sum(1)
            own, escapes[e], means[e, 0, targeted], precisions[e, 0, targeted] = _mixture(
                z[:, targeted], usual
            )
            gain += max(0, own - ROW_TOLERANCE * len(z)) if escapes[e] > RARE else 0
    if gain < LEAST_GAIN:
        return None
    own_laws = {"intervened_mean": means, "intervened_precision": precisions, "escapes": log_odds_of(escapes)}
    return Laplace.at(replace(laplace.saturated, escapes=True), values | own_laws, laplace.widths)


def _mixture(values: Tensor, usual: Tensor) -> tuple[float, Tensor, Tensor, Tensor]:
    """For (rows, S) targets and each row's usual log-density: the gain, the escapes, and means and precisions."""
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
    return float(gain), escapes, mean, 1 / variance


def _normal(values: Tensor, mean: Tensor | float, variance: Tensor) -> Tensor:
    """The log-density, but for its constant."""
    return -((values - mean).square() / variance + variance.log()) / 2
