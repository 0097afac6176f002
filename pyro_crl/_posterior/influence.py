"""Causal influences (Definition 5.1 of von Kügelgen et al., 2023), over restarts, graphs and mixings."""

import numpy as np
import torch
from torch import Tensor

from .doubt import Doubt
from .fitted import Fitted
from .record import Record

DRAWS = 1000  # a restart
INTERVAL = (0.05, 0.95)


def influences(record: Record, environment: int | None) -> dict[str, np.ndarray]:
    """The (n, n) mean and the ends of the interval, in nats."""
    parts = []
    for guide in record.program.restarts:
        for index, count in enumerate(_shares(guide.graph_logits, DRAWS).tolist()):
            if count:
                parts.append(_draws(record, Fitted(record.program.model, guide, index), environment, count))
    draws = torch.cat(parts).numpy()
    low, high = np.quantile(draws, INTERVAL, axis=0)
    return {"mean": draws.mean(0), "low": low, "high": high}


def _shares(logits: Tensor, total: int) -> Tensor:
    """Whole numbers in proportion to the probabilities."""
    return (logits.softmax(0).cumsum(0) * total).round().diff(prepend=logits.new_zeros(1)).long()


def _draws(record: Record, fitted: Fitted, environment: int | None, count: int) -> Tensor:
    """An influence C is that of a linear edge of strength √(exp(2C) − 1), and takes its doubt on that scale."""
    strength = (2 * fitted.scm(environment).influences(fitted.edges(environment))).expm1().sqrt()
    centre, drawn = Doubt.of(record, fitted).strengths(environment, count)
    return (strength.copysign(centre) + drawn - centre).square().log1p() / 2
