"""Which result of von Kügelgen et al. (2023) covers a layout of experiments."""

from collections.abc import Sequence

import numpy as np

from .text import PAPER

SOFT = (
    "The interventions are taken to be soft. They show that one latent is an ancestor of another only if they change "
    "its effect. They say nothing of an edge's weight, and each latent may hold some of its ancestors."
)


def coverage(targets: np.ndarray, groups: Sequence[int]) -> str:
    """A sentence, for (E, n) targets. Environments in one group were known beforehand to share their target."""
    single = targets & (targets.sum(1, keepdims=True) == 1)
    paired = np.bincount(groups)[list(groups)] > 1
    if single[paired].any(0).all():
        return f"Theorem 4.3 of {PAPER} applies: a known pair of interventions on each latent."
    if not single.any(0).all():
        return "No result covers this layout: some latent has no intervention of its own."
    if targets.any(1).all():
        return "No result covers this layout: it has neither a control nor a known pair on each latent."
    if targets.shape[1] <= 2:
        return f"Theorem 4.1 of {PAPER} applies: a control, and an intervention on each latent."
    return (
        "There is a control, and an intervention on each latent. That this identifies two latents is proved. For more "
        f"it is the conjecture of §6 of {PAPER}."
    )


def perfection(targets: np.ndarray) -> str:
    """A sentence on how far (E, n) targets let the data test that interventions are perfect."""
    if (targets.sum(0) > 1).all():
        return (
            "Assumed: at least one intervention on each latent is perfect. The others are checked against it."
        )
    return (
        "Largely assumed: the interventions are perfect, and cut a latent off from its causes. If its only experiment "
        "just shifts it, the edges into it are missed."
    )
