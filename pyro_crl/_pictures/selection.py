"""Which environments a picture shows."""

from .._posterior.posterior import BasePosterior

MOST_ENVIRONMENTS = 40


def environments_shown(post: BasePosterior) -> list[int]:
    """All; or of too many, a control and the strongest experiments."""
    if len(post.environments) <= MOST_ENVIRONMENTS:
        return list(range(len(post.environments)))
    return [*post._record.controls[:1], *post._findings.examples(MOST_ENVIRONMENTS - 1)]
