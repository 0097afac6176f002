"""How far modes agree on the latents, and whose latents stand for them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._model.flow import through
from .laplace.expansion import Laplace
from .rows import Rows
from .traces import single

COMPARED_ROWS = 8192  # a budget: on these the modes' latents are correlated, with an error of about 0.01


@torch.no_grad()
def correlations(modes: Sequence[Laplace], codes: Rows) -> Tensor:
    """(M, M, n): Spearman's, of each latent in two modes, within environments, as any fit tells those apart."""
    sample = codes.sample(COMPARED_ROWS)
    ranks = torch.stack([_centred_ranks(each, sample) for each in modes])
    return torch.stack([torch.cosine_similarity(own[None], ranks, 2).mean(1) for own in ranks])


def most_central(correlations: Tensor) -> int:
    """The mode whose latents are most like the others'. Of several, it is the first.

    Its weight is no guide. Where only one environment has rows, a flow can turn them about at no cost in likelihood.
    """
    others = 1 - torch.eye(len(correlations)).to(correlations)
    return int((correlations.abs().mean(2) * others).sum(1).argmax())


def _centred_ranks(laplace: Laplace, codes: Tensor) -> Tensor:
    saturated, values = laplace.saturated, single(laplace.values)
    y = through(saturated.flow, codes.float() - values["offsets"])[0]
    z = saturated.mixing.given(values).layer(y).latents
    return z.argsort(1).argsort(1).double() - (z.shape[1] - 1) / 2
