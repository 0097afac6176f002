"""Whether independent restarts found the same latents."""

import torch

from ..._model.maps import affine
from ..rows import Rows
from .hypotheses import Outcome

ROWS = 8192  # over all environments


@torch.no_grad()
def agreement(outcome: Outcome, rows: Rows) -> list[float]:
    """Each latent's least rank correlation between the best restart and another, under the most probable graph.

    It is taken within environments, as almost any two fits agree on how the environments differ.
    """
    found, x = outcome.hypotheses, rows.sample(ROWS)
    y = outcome.flow(x.flatten(0, 1).T, found.flow_of[:, 0])[0]
    ranks = affine(found.heads[:, 0].to(y), y).unflatten(-1, x.shape[:2]).argsort().argsort().double()
    ranks = ranks - ranks.mean(-1, keepdim=True)
    return torch.cosine_similarity(ranks[:1], ranks[1:], -1).mean(-1).amin(0).tolist()
