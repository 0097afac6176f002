"""Which pairs of latents an edge joins, whichever way it points."""

import numpy as np
import pandas as pd
import torch

from .._model.confounding import correlations
from .influence import mechanism_draws
from .record import Record

# Thresholds that define the verdicts. They change no probability.
LINKED = 0.9  # the probability from which a pair is called linked
CONFOUNDED = 0.5  # the probability above which a hidden common cause is drawn, and named in the summary
FAINT = 0.2  # a weight, in standard deviations of the two latents' noise terms
RULED_OUT = 0.05  # the probability of a link that is more than faint, as a share of the link's prior
LEARNED = 3.0  # the Bayes factor, for or against, under which the data have said next to nothing of a link


def links(record: Record) -> pd.DataFrame:
    names, program = pd.Series(record.latent_names).to_numpy(), record.program
    first, second = pairs = np.triu_indices(len(names), 1)
    probability, strong = (
        np.minimum(p + p.T, 1)[pairs] for p in (program.edges.mean(0).numpy(), _strong(record))
    )
    prior = program.prior_links.numpy()[pairs].clip(max=1)
    verdict = np.select(
        [probability >= LINKED, strong <= RULED_OUT * prior], ["linked", "unlinked"], "undecided"
    )
    columns = {"first": names[first], "second": names[second], "probability": probability, "prior": prior}
    table = pd.DataFrame(columns | {"verdict": verdict, "confounded": _confounded(record, pairs)})
    return table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)


def learned_nothing(table: pd.DataFrame) -> bool:
    """Whether the data decide no link that the prior left open, and move none of their odds far."""
    open_ = table[~table.prior.isin([0, 1])]
    p, prior = open_.probability, open_.prior
    moved = (p * (1 - prior) > LEARNED * prior * (1 - p)) | (LEARNED * p * (1 - prior) < prior * (1 - p))
    return bool(len(open_)) and not (moved | open_.verdict.eq("unlinked")).any()


def _confounded(record: Record, pairs: tuple[np.ndarray, ...]) -> np.ndarray:
    """The probability that hidden causes give the two noise terms a correlation that is more than faint.

    A background latent counts as hidden. A soft intervention does not cut such a cause, and so can't reveal it.
    """
    program, n = record.program, len(record.all_names)
    if not (program.draws and "confounding" in program.draws.sites and program.model._interventions.cuts):
        return np.full(len(pairs[0]), np.nan)
    direct = correlations(
        program.draws.sites["confounding"].flatten(0, 1).double(), torch.zeros(n, dtype=torch.bool)
    )
    hidden = mechanism_draws(record)[1] * (torch.arange(n) >= len(record.latent_names))[:, None]
    paths = (torch.eye(n) - hidden).inverse()
    covariance = paths.mT @ direct @ paths
    spreads = covariance.diagonal(dim1=1, dim2=2).sqrt()
    return (covariance.abs() > FAINT * spreads[..., None] * spreads[:, None]).double().mean(0).numpy()[pairs]


def _strong(record: Record) -> np.ndarray:
    """The probability of each edge being more than faint. Without draws of the weights, any edge counts as such."""
    if record.program.draws is None:
        return record.program.edges.mean(0).numpy()
    return (mechanism_draws(record)[1].abs() > FAINT).double().mean(0).numpy()
