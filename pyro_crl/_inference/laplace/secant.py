"""Correcting the information of the further terms with the log-likelihood's own curvature.

A term can move mass out of a tail that holds no rows. Every row then gains a little, so the outer products of scores
promise tens of nats, though the gain ends once that tail is empty. The second derivative shows this.
"""

import torch
from torch import Tensor

from .expansion import TOLERANCE, Laplace
from .gaussian import Block
from .mixture import CoefficientPrior
from .prior import Prior

DECISIVE_GAIN = 1000.0  # a budget: of a term that promises so many nats, enough would be left in any case
# Of the finite difference, in standard errors: the scale on which the curvature matters.
DIFFERENCE_STEP = 0.5


def with_secants(laplace: Laplace, prior: Prior, mixtures: CoefficientPrior, which: Tensor) -> Laplace:
    """For some (G,) terms: add the curvature that the outer products miss on the way to each one's own mode."""
    marginal, curves, size = laplace.marginal(prior), laplace.values["curves"], mixtures.terms.size
    result, likelihood = laplace, marginal.likelihood
    for k in which.nonzero()[:, 0].tolist():
        own = torch.arange(size, device=which.device) + (k - len(which)) * size
        scales = prior.scales[0][-len(likelihood.slope) :].index_put((own,), mixtures.blocks.widest[k])
        block = Block.of(likelihood.slope, likelihood.precision, scales)
        mean = block.given(scales[None, :0], False)
        columns = (torch.cholesky_inverse(block.factor) * block.scales * block.scales[:, None])[:, own]
        distance = mean[0, own] - curves[k]
        slope = torch.linalg.solve(columns[own], distance)
        squared, whole = (float(x @ torch.linalg.solve(columns[own], x)) for x in (distance, mean[0, own]))
        if (
            not max(2 * TOLERANCE, whole / 4) < squared < 2 * DECISIVE_GAIN
        ):  # if most of it is fitted, the term stands
            continue
        # All other parameters follow the term, as they do in the integral.
        shared, each = marginal.complete(torch.cat([mean, mean - columns @ slope]), random=False)
        share = DIFFERENCE_STEP / squared**0.5
        missed = _missed(laplace, share * (shared[0] - shared[1]), share * (each[0] - each[1]))
        result = result.informed(own[:, None], own, missed / (share * squared) ** 2 * slope.outer(slope))
    return result


def _missed(laplace: Laplace, shared: Tensor, own: Tensor) -> float:
    """The second derivative along a step, beyond the expansion's. A fold can spoil one side, so the lesser counts."""
    flat, sides = laplace.flat, []
    for step in ((shared, own), (-shared, -own)):
        trial = laplace.values_at((flat[0] + step[0], flat[1] + step[1]))
        sides.append(2 * (float(laplace.local.moved(*step).value) - laplace.saturated.log_likelihood(trial)))
        if not sides[-1] > 0:
            return 0.0
    return min(sides)
