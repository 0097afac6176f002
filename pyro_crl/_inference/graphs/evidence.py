"""The marginal likelihood of each DAG, given a Gaussian likelihood of the weights.

Under normal priors it is the closed form in :mod:`..laplace.gaussian`. The prior of a weight is a mixture of normals,
so each is replaced by one normal, whose variance is its posterior mean. As in expectation propagation, the evidence is
then corrected edge by edge, which is exact if the weights are independent a posteriori.

The weights are flattened with a row for each effect, so those of a graph are ``graph.T.flatten()``.
"""

import torch
from torch import Tensor

from ..._model.linear import WEIGHT_SCALES
from ..laplace.gaussian import Block, Quadratic

PASSES = 3
SCALE_SWEEPS = 8  # of the Gibbs sampler, over the weights of one graph and their scales
VALUES_AT_ONCE = 1 << 21


def mixture(like: Tensor) -> tuple[Tensor, Tensor]:
    """The variances of the weights' prior, and their log-probabilities."""
    scales, shares = like.new_tensor(list(WEIGHT_SCALES.items())).T
    return scales.square(), shares.log()


def log_evidence(likelihood: Quadratic, graphs: Tensor) -> Tensor:
    """(K,), for (K, n, n) graphs and one likelihood."""
    present = graphs.mT.flatten(1)
    counts, result = present.sum(1), likelihood.constant.repeat(len(graphs))
    for count in counts[counts > 0].unique().tolist():
        for which in (counts == count).nonzero()[:, 0].split(VALUES_AT_ONCE // count**2):
            edges = present[which].nonzero()[:, 1].view(-1, count)
            result[which] += _integral(
                likelihood.slope[edges], likelihood.precision[edges[..., None], edges[:, None]]
            )
    return result


def _integral(slope: Tensor, precision: Tensor) -> Tensor:
    variances, log_shares = mixture(slope)
    current = torch.ones_like(slope)
    for _ in range(PASSES):
        block = Block.of(slope, precision, current.sqrt())
        root = torch.linalg.solve_triangular(block.factor, current.sqrt().diag_embed(), upper=False)
        mean, variance = (root * block.slope[..., None]).sum(-2), root.square().sum(-2)
        # What each weight's marginal gains if another normal prior takes the place of its present one.
        change = 1 / variances - 1 / current[..., None]
        ratio = 1 + variance[..., None] * change
        gains = (
            log_shares
            - ((ratio * variances / current[..., None]).log() + mean[..., None] ** 2 * change / ratio) / 2
        )
        current = 1 / (gains.softmax(-1) @ (1 / variances))
    return block.log_integral + gains.logsumexp(-1).sum(-1)


class Present:
    """The likelihood of only those weights that each of C graphs has, under that graph's own choice of likelihood."""

    def __init__(self, likelihoods: Quadratic, choice: Tensor, present: Tensor) -> None:
        self.edges = present.double().topk(max(1, int(present.sum(1).max()))).indices
        self.slope = likelihoods.slope[choice[:, None], self.edges]
        self.precision = likelihoods.precision[
            choice[:, None, None], self.edges[..., None], self.edges[:, None]
        ]

    def block(self, scales: Tensor) -> Block:
        """Their posterior under (C, n²) prior scales, which are 0 for absent edges."""
        return Block.of(self.slope, self.precision, scales.gather(1, self.edges))

    def draw(self, scales: Tensor) -> Tensor:
        drawn = self.block(scales).given(scales.new_zeros(1, 0), random=True)[0]
        return torch.zeros_like(scales).scatter(1, self.edges, drawn)


def draw_weights(likelihoods: Quadratic, choice: Tensor, graphs: Tensor) -> Tensor:
    """A (C, n²) draw of the weights of each of C graphs, under its own choice among the likelihoods."""
    present = graphs.mT.flatten(1)
    own, (variances, log_shares) = Present(likelihoods, choice, present), mixture(likelihoods.slope)
    weights = own.draw(present.to(variances))
    for _ in range(SCALE_SWEEPS):
        logits = log_shares - (variances.log() + weights[..., None].square() / variances) / 2
        weights = own.draw(variances[pick(logits)].sqrt() * present)
    return weights


def pick(logits: Tensor) -> Tensor:
    """A categorical draw along the last dimension, by the Gumbel trick."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)
