"""From the mixed latents to what a screen reads: background, batches, replicates, direct effects, and counts."""

import numpy as np

BACKGROUND, BATCH, REPLICATE = 0.7, 0.5, 0.3  # their effects on a column, beside the latents' 1
DIRECT = -3.0  # likewise
GAINS = (0.1, 0.6)  # by which a count's log-mean follows all those
LEVELS, DEPTHS = 1.2, 0.4  # the spreads of the columns' log-means, and of the rows' log-depths
DISPERSION, DISPERSIONS = 0.13, 0.5  # the median of the columns', and the spread of their logarithms


def with_nuisances(
    x: np.ndarray,
    background: int,
    batch: np.ndarray,
    replicate: np.ndarray,
    direct: int,
    reached: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """For (environments, rows, d) columns, with each row's batch and replicate, and whether it was reached."""
    d = x.shape[-1]
    x = x + rng.normal(size=(*batch.shape, background)) @ rng.normal(0, BACKGROUND, (background, d))
    for group, scale in (batch, BATCH), (replicate, REPLICATE):
        if group.any():
            x = x + rng.normal(0, scale, (group.max() + 1, d))[group]
    for own, rows in zip(x, reached, strict=True):
        own[np.ix_(rows, rng.choice(d, direct, replace=False))] += DIRECT
    return x


def as_counts(x: np.ndarray, depth: float, rng: np.random.Generator) -> np.ndarray:
    """Negative binomial ones, with about this total in a typical row. No row is empty."""
    d = x.shape[-1]
    means = np.exp(rng.normal(0, LEVELS, d) + rng.uniform(*GAINS, d) * x)
    means *= depth * rng.lognormal(0, DEPTHS, (*x.shape[:-1], 1)) / means.sum(-1, keepdims=True)
    dispersions = DISPERSION * rng.lognormal(0, DISPERSIONS, d)
    counts = rng.poisson(rng.gamma(1 / dispersions, means * dispersions))
    counts[~counts.any(-1), means.sum((0, 1)).argmax()] = 1
    return counts.astype(float)
