"""The exact evidence and posterior of linear Gaussian mechanisms, given the latents' moments.

To be conjugate, it has one broad normal in place of the weights' prior. So it sets guides and starts, and never
decides a graph's probability.

``scatter`` is always (..., E, n + 1, n + 1): the sum of u uᵀ over each environment's rows, where u is the
latents followed by a 1. Dividing it by T raises the likelihood to the power 1/T. ``targets`` is (E, n).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .linear import OFFSET_SCALE, RATE, SHAPE, LinearGuide, active

# Of the one normal that stands for the weights' mixture, where the prior must be conjugate.
WEIGHT_SCALE = 2.0


def prior_scales(n: int, like: Tensor) -> Tensor:
    """The prior scale of n weights and an intercept, at unit noise."""
    return pad(like.new_full((n,), WEIGHT_SCALE), (0, 1), value=OFFSET_SCALE)


def _base(scatter: Tensor, graphs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Regress each latent on its parents, where it is left alone.

    Returns the coefficients' mean and the Cholesky factor of their precision, the rows, and the residual.
    """
    n = targets.shape[-1]
    pooled = torch.einsum("...eab,ej->...jab", scatter, (~targets).to(scatter.dtype))
    used = active(graphs)
    own = pooled[..., :n].diagonal(dim1=-3, dim2=-1).mT  # [j] is the products of latent j with u
    gram = pooled * (used[..., :, None] & used[..., None, :]) + prior_scales(n, scatter).pow(-2).diag()
    factor = torch.linalg.cholesky_ex(gram)[0]
    mean = torch.cholesky_solve((own * used)[..., None], factor)[..., 0]
    return mean, factor, pooled[..., n, n], own.diagonal(dim1=-2, dim2=-1) - (mean * own).sum(-1)


def _intervened(scatter: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the rows and the residual of each latent, were it the target of each environment."""
    sums, rows = scatter[..., -1, :-1], scatter[..., -1, -1:]
    mean = sums / (rows + OFFSET_SCALE**-2)
    return mean, rows, scatter.diagonal(dim1=-2, dim2=-1)[..., :-1] - mean * sums


def _log_marginal(rows: Tensor, residual: Tensor, log_shrinkage: Tensor) -> Tensor:
    shape = SHAPE + rows / 2
    prior = SHAPE * math.log(RATE) - math.lgamma(SHAPE)
    posterior = shape * (RATE + residual / 2).log() - shape.lgamma()
    return prior - posterior - log_shrinkage - rows / 2 * math.log(2 * math.pi)


def log_evidence(scatter: Tensor, graphs: Tensor, targets: Tensor) -> Tensor:
    """Each latent's term of log p(latents | graph, targets), mechanisms integrated out: (..., n)."""
    _, factor, rows, residual = _base(scatter, graphs, targets)
    shrinkage = factor.diagonal(dim1=-2, dim2=-1) * prior_scales(targets.shape[-1], scatter)
    base = _log_marginal(rows, residual, shrinkage.log().sum(-1))
    return base + (intervened_evidence(scatter) * targets).sum(-2)


def intervened_evidence(scatter: Tensor) -> Tensor:
    """(..., E, n): the log-evidence of each latent's values in each environment, were it the target."""
    _, rows, residual = _intervened(scatter)
    return _log_marginal(rows, residual, (rows * OFFSET_SCALE**2).log1p() / 2)


def posterior(scatter: Tensor, graphs: Tensor, targets: Tensor) -> LinearGuide:
    """The guide that maximises the ELBO, for K graphs with a scatter each or one for all."""
    mean, factor, rows, residual = _base(scatter, graphs, targets)
    intervened_mean, intervened_rows, intervened_residual = _intervened(scatter)
    shape = SHAPE + rows / 2
    guide = LinearGuide(len(graphs), *targets.shape).to(scatter)
    state = {
        "coefficients": mean,
        "scale_tril": torch.linalg.cholesky(torch.cholesky_inverse(factor)),
        "shape": shape,
        "log_precision": (shape / (RATE + residual / 2)).log()[:, None],
        "intervened_mean": intervened_mean,
        "rows": intervened_rows,
        "intervened_log_precision": ((SHAPE + intervened_rows / 2) / (RATE + intervened_residual / 2)).log(),
    }
    guide.load_state_dict(
        {name: value.expand(len(graphs), *value.shape[1:]) for name, value in state.items()}
    )
    return guide
