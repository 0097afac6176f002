"""A rough evidence for each candidate target, given normal latents and their mechanisms. It only proposes."""

import math

import torch
from torch import Tensor

from ..._model import conjugate
from ..layout import Layout


def weigh_targets(scatter: Tensor, weights: Tensor, layout: Layout, in_terms: Tensor | float = 0.0) -> Tensor:
    """(E, T) log-probabilities, from the latents' (E, n + 1, n + 1) scatter and the (n, n) weights.

    ``in_terms`` is what further terms add to a row's log-density if a latent is a target, less what they add if not.
    """
    eye, rows, candidates = torch.eye(layout.n).to(scatter), scatter[:, -1, -1:], layout.candidates
    squares = ((eye - weights) @ scatter[:, :-1, :-1] * (eye - weights)).sum(-1)
    usual = -(squares + rows * math.log(2 * math.pi)) / 2
    gains = (conjugate.intervened_evidence(scatter) - usual + rows * in_terms) @ candidates.T.to(scatter)
    feedback = torch.linalg.slogdet(eye - weights * ~candidates[..., None])[1]
    return layout.weigh(gains + rows * feedback).log_softmax(-1)
