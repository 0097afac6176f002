"""Causal influences (Definition 5.1 of von Kügelgen et al., 2023), over chains, graphs and mixings."""

import numpy as np
import torch
from torch import Tensor

from .._inference.program import MechanismDraws
from .._model.linear import LinearGaussian, LinearSCM
from .doubt import Doubt
from .effects import INTERVAL
from .fitted import Fitted
from .record import Record

DRAWS = 1000  # a chain; a budget
LOTS = 200  # a budget: batches in which they are dealt to graphs
COSTLY_LOTS = 20  # likewise, where an influence has no closed form


def influences(record: Record, environment: int | None) -> dict[str, np.ndarray]:
    """The (n, n) mean and the ends of the interval, in nats."""
    drawn = record.program.draws
    if not record.latent_names:
        return dict.fromkeys(("mean", "low", "high"), np.zeros((0, 0)))
    draws = (
        _from_guides(record, environment) if drawn is None else _from_draws(record, drawn, environment)
    ).numpy()
    low, high = np.quantile(draws, INTERVAL, axis=0)
    return {"mean": draws.mean(0), "low": low, "high": high}


def mechanism_draws(record: Record) -> tuple[Tensor, Tensor]:
    """(draws, n, n) edges, and their signed sizes in units of the two noise terms, with any curve counted in."""
    draws = record.program.draws
    if draws is None:
        sizes = (2 * _from_guides(record, None)).expm1().sqrt()
        return sizes > 0, sizes
    scales = draws.noise_scale
    weights = draws.weights * scales[..., None] / scales[..., None, :]
    return draws.edges.flatten(0, 1), weights.hypot(draws.curvature).copysign(weights).flatten(0, 1).double()


def _from_draws(record: Record, draws: MechanismDraws, environment: int | None) -> Tensor:
    targets, cuts = record.program.model.targets[:, 0], record.program.model._interventions.cuts
    weights, scales = draws.weights.flatten(0, 1).double(), draws.noise_scale.flatten(0, 1).double()
    if environment is not None:
        own = targets.nonzero()[:, 0] == environment
        weights = weights * ~(targets[environment] & cuts)
        scales[:, targets[environment]] = draws.intervened_scale.flatten(0, 1)[:, own].double()
    fitted, curvature = Fitted(record.program.model, record.program.guide), draws.curvature.flatten(0, 1)
    strengths = LinearSCM(weights.mT, torch.zeros_like(scales), scales**-2).strengths()
    strengths = strengths.hypot(curvature * ~(fitted.targets(environment) & cuts))
    if fitted.model._mechanisms.kind != "linear" and cuts:
        # That is the influence to first order. In the best graph the exact one is known, and sets the draws' scale.
        edges, present = fitted.edges(environment), strengths > 0
        exact = (2 * fitted.scm(environment).influences(edges)).expm1().sqrt()
        strengths = strengths * torch.where(
            edges & present.any(0), exact * present.sum(0) / strengths.sum(0), 1
        )
    return strengths.square().log1p() / 2


def _from_guides(record: Record, environment: int | None) -> Tensor:
    parts = []
    lots = LOTS if isinstance(record.program.model._mechanisms, LinearGaussian) else COSTLY_LOTS
    for guide in record.program.chains:
        shares = _shares(guide.graph_logits, lots)
        for doubt in Doubt.each(record, guide, shares.nonzero()[:, 0].tolist()):
            parts.append(_draws(doubt, environment, int(shares[doubt.fitted.index]) * DRAWS // lots))
    return torch.cat(parts)


def _shares(logits: Tensor, total: int) -> Tensor:
    """Whole numbers in proportion to the probabilities."""
    return (logits.softmax(0).cumsum(0) * total).round().diff(prepend=logits.new_zeros(1)).long()


def _draws(doubt: Doubt, environment: int | None, count: int) -> Tensor:
    """An influence C is that of a linear edge of strength √(exp(2C) − 1), and takes its doubt on that scale."""
    fitted = doubt.fitted
    strength = (2 * fitted.scm(environment).influences(fitted.edges(environment))).expm1().sqrt()
    centre, drawn = doubt.strengths(environment, count)
    return (strength.copysign(centre) + drawn - centre).square().log1p() / 2
