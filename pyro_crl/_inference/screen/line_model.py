"""The model of a screen's mean shifts, given which experiments share a latent.

Whatever the graph, all interventions on one latent move the mean signal along one line, that of its total effects:

    shift of e = baseline + mean covariates of e · their effects + strength of e · direction of its latent + error

The baseline, the effects and the directions are integrated out together. So a batch that nearly coincides with an
experiment leaves that experiment in doubt. The error is that of a mean, plus what the experiment's rows share, plus a
departure from the line. A mean is normal whatever the law of a row, so a skewed latent fakes no target here.

Each prior is a grid of values with their log-probabilities. Every scale but the offsets' has a value in each group of
coordinates.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.special import gammaln, log_softmax


@dataclass(frozen=True)
class Grid:
    values: np.ndarray
    log_probs: np.ndarray


def _spike_and_slab(least: float, most: float, size: int, fall: float, spike: float = 0.0) -> Grid:
    """Half of the mass is at the spike. The rest is spread over a log scale, and falls by this factor along it."""
    slab = log_softmax(np.linspace(0, -np.log(fall), size))
    return Grid(np.r_[spike, np.geomspace(least, most, size)], np.r_[0, slab] - np.log(2))


# What the variance of a mean grows by, as a multiple of itself, if rows are related, as clones of a cell are.
INFLATIONS = _spike_and_slab(0.04, 3.5, 20, 3)
# The variance of an experiment's drift in every direction alike, as a share of a row's.
DRIFTS = _spike_and_slab(1 / 8000, 1 / 200, 16, 3)
# The variance of an offset that an experiment's rows share in each column, as a share of that column's noise.
OFFSETS = _spike_and_slab(1 / 2000, 0.5, 48, 10)
# The degrees of freedom with which the sum of those three varies between experiments, as a clone can take one over.
FREEDOM = 8.0
# The length of an experiment's departure from its line, as a share of its shift's.
DEPARTURES = Grid(np.array([0.04, 0.06, 0.08, 0.11, 0.14, 0.18, 0.22]), log_softmax(-np.arange(7) / 5))
# The length of a direction or of a covariate's effect, in standard deviations of a row. The spike stands for none.
LENGTHS = _spike_and_slab(0.3, 300, 100, 30, spike=0.01)
# An experiment's strength, relative to the others on its line. Its logarithm has a Laplace prior.
_LOG_STRENGTHS = np.arange(-3.6, 2.01, 0.04)
STRENGTHS = Grid(np.exp(_LOG_STRENGTHS), log_softmax(-abs(_LOG_STRENGTHS) / 0.4))
SIGNS = (4.0, 0.5)  # the prior counts of a line's more common sign, and of the other
# The prior's, of an experiment's having a latent of its own, to its joining one other experiment's.
NEW_LATENT_LOG_ODDS = -1.0
# Half of the new directions hold a share of one other line's, as a cause's total effects hold its child's.
OVERLAP = 0.5  # the standard deviation of that share
BROAD = 1e4  # the prior variance of the baseline, in that of a row


Values: TypeAlias = np.ndarray | float


def log_density(squares: Values, variance: Values, shared: Values, dimensions: Values) -> np.ndarray:
    """Of an error with this squared length and this variance in each dimension, up to a constant.

    The ``shared`` part of the variance varies between experiments, so the law is Student's t.
    """
    half, size = _freedom(variance, shared) / 2, dimensions / 2
    normaliser = gammaln(half + size) - gammaln(half) - size * np.log(half * variance)
    return np.asarray(normaliser - (half + size) * np.log1p(squares / (2 * half * variance)))


def expected_variance(squares: Values, variance: Values, shared: Values, dimensions: Values) -> np.ndarray:
    """That of the normal law which this error most likely came from."""
    freedom = _freedom(variance, shared)
    return np.asarray((freedom * variance + squares) / (freedom + dimensions))


def _freedom(variance: Values, shared: Values) -> Values:
    return FREEDOM / ((shared / variance) ** 2 + 1e-7)


def log_sum(logits: np.ndarray) -> np.ndarray:
    """Along the last axis. SciPy's takes ten times as long on arrays this small."""
    top = logits.max(-1, keepdims=True)
    return np.asarray(top[..., 0] + np.log(np.exp(logits - top).sum(-1)))


def pick(logits: np.ndarray, rng: np.random.Generator) -> int:
    sums = np.exp(logits - logits.max()).cumsum()
    return int(sums.searchsorted(rng.random() * sums[-1], "right"))
