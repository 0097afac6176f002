"""Which mechanisms a new data set has changed.

A latent that merely moves with its parents keeps a standard normal noise term, independent of them. So each term
is tested for a departure from that, against what chance and the fit's own error would give.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, MultivariateNormal, Normal

from .._environments.records import Measured
from .departures import departures
from .fitted import Fitted
from .record import Record

LEAST_ROWS = 20  # as for an environment of a fit
MOST_ROWS = 5000  # a budget. By then the fit's own error outweighs that of the rows
MOST_VALUES = 1 << 21  # likewise, for many columns
GRAPHS = 8  # a budget: the most probable, over which the answer is averaged
ERROR_SCALE = 0.04  # of the prior on the departure that a fit's error gives a term when nothing has changed
# Likewise, on the share of the largest other departure that an imperfect unmixing passes on to it.
LEAK_SCALE = 0.1
CHANGE_SCALES = (0.1, 0.3, 1.0, 3.0)  # of the prior on a real change, all equally likely
ITERATIONS = 20  # a budget


def attribute(record: Record, x: Measured) -> np.ndarray:
    """The probability that each mechanism differs from its usual one, if a priori one of the n does."""
    if len(x) < LEAST_ROWS:
        raise ValueError(f"x has {len(x)} rows, too few to show a change. Pass at least {LEAST_ROWS}.")
    count, program = min(MOST_ROWS, MOST_VALUES // x.values.shape[1]), record.program
    if not record.latent_names:
        return np.zeros(0)
    rows = Fitted(program.model, program.guide).prepared(*x[torch.randperm(len(x))[:count].numpy()], None)
    weights = program.guide.graph_logits[:GRAPHS].softmax(0)
    weights = weights[weights > weights[0] / 100]
    worth = len(rows) * torch.tensor(record.reliabilities or [1.0])[:, None] ** 2
    error = 1 / worth + record.notes.temperature / sum(map(len, record.latents)) + ERROR_SCALE**2
    each = [_changed(Fitted(program.model, program.guide, k), rows, error) for k in range(len(weights))]
    return (weights @ torch.stack(each) / weights.sum()).numpy().clip(max=1)


def _changed(fitted: Fitted, x: Tensor, error: Tensor) -> Tensor:
    """``error`` is the variance of each latent's departures when nothing has changed."""
    own, dependence = departures(*_noise_terms(fitted, x), fitted.graph)
    n = len(own)
    scale = own[:, 1].clamp(min=-1)  # a latent that is held still leaks little
    size = own[:, 0].hypot(scale).hypot(dependence[:, :n].norm(dim=1))
    null = error + (LEAK_SCALE * (size * (1 - torch.eye(n))).amax(1, keepdim=True)) ** 2
    # A change may spare the mean, the scale, the shape or the dependence, so each of them counts on its own.
    used = torch.cat([torch.ones_like(own), fitted.graph.T.repeat(1, 2)], 1)
    values = torch.cat([own, dependence], 1)
    changed = Normal(0, (null + torch.tensor(CHANGE_SCALES)[:, None, None] ** 2).sqrt()).log_prob(values)
    ratio = (changed - Normal(0, null.sqrt()).log_prob(values)).logsumexp(0) - math.log(len(CHANGE_SCALES))
    log_odds = ((ratio.logaddexp(torch.zeros(())) - math.log(2)) * used).sum(1) - math.log(max(n - 1, 1))
    return log_odds.sigmoid()


def _noise_terms(fitted: Fitted, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's noise terms under the usual mechanisms, and its latents.

    A noisy row's expected latents move when any of them does. So its latents are drawn instead, under a Gaussian
    law of the noise terms that EM fits to these rows.
    """
    z, log_weights = fitted.candidates(x)
    noise, log_slope = fitted.scm(None).to_noise(z, z)
    log_weights = log_weights + log_slope.sum(-1)
    posterior = log_weights
    for _ in range(ITERATIONS if len(z) > 1 else 0):
        weights, flat = posterior.softmax(0).flatten() / len(x), noise.flatten(0, 1)
        covariance = flat.T.cov(aweights=weights).reshape(z.shape[-1], -1) + 1e-6 * torch.eye(z.shape[-1])
        posterior = log_weights + MultivariateNormal(weights @ flat, covariance).log_prob(noise)
    chosen = Categorical(logits=posterior.T).sample(), torch.arange(len(x))
    return noise[chosen], z[chosen]
