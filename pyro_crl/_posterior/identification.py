"""Which result of von Kügelgen et al. (2023) covers a layout of experiments."""

from collections.abc import Hashable, Sequence

import numpy as np

from .._environments.tables import listing


def untargeted_alarm(targets: np.ndarray, names: Sequence[Hashable]) -> str | None:
    """What to tell a user if, by these (E, n) targets, some latent is never intervened on."""
    missed = [names[i] for i in np.flatnonzero(~targets.any(0)).tolist()]
    if not missed:
        return None
    return (
        f"No environment targets {listing(missed)}. Neither such a latent nor the graph is identified, even between "
        "the other latents, so don't trust the probabilities. Add an experiment on it; or, if it is only noise or "
        "comes from unrelated columns, pass a smaller n_latents."
    )


def coverage(targets: np.ndarray, groups: Sequence[int]) -> str:
    """A sentence, for (E, n) targets. Environments in one group were known beforehand to share their target."""
    single = targets & (targets.sum(1, keepdims=True) == 1)
    paired = np.bincount(groups)[list(groups)] > 1
    if single[paired].any(0).all():
        return "Theorem 4.3 covers this layout: a known pair of interventions on each latent."
    if not single.any(0).all():
        return "No result covers this layout: some latent has no intervention of its own."
    if targets.any(1).all():
        return "No result covers this layout: it has neither a control nor a known pair on each latent."
    result = "Theorem 4.1" if targets.shape[1] <= 2 else "The conjecture of §6"
    return f"{result} covers this layout: a control, and an intervention on each latent."
