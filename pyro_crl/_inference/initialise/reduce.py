"""Find n coordinates that keep what the d columns hold."""

from copy import deepcopy
from dataclasses import replace

import scipy.linalg
import torch
from torch import Tensor

from ..._model.reduction import Autoencoder, Reduction
from ..rows import Rows
from ..training import Stage, train
from .axes import discriminants, principal_axes

BATCH = 512  # rows over all environments; a budget
PLANE_TOLERANCE = 1e-10  # the share of variance off an n-dimensional plane that rounding explains


def fit_reduction(rows: Rows, n: int, stage: Stage) -> Reduction:
    """Keep n of the columns if the others follow from them linearly; otherwise the better of two autoencoders."""
    d = rows.values.shape[1]
    mean, scale = rows.values.mean(0), rows.values.std(0)
    scale = torch.where(scale > 0, scale, 1)  # a column may vary in its wild rows alone
    standard = replace(rows, values=(rows.values - mean) / scale)
    sample = standard.sample(32_768)
    centred = (sample - sample.mean((0, 1))).flatten(0, 1) / (sample[..., 0].numel() - 1) ** 0.5
    variances, axes = principal_axes(centred)
    root = variances.clamp(min=0).sqrt()[:, None] * axes.T  # the covariance is rootᵀ root

    if centred.square().sum() - variances[-n:].sum() <= PLANE_TOLERANCE * d:
        reduction = _choose_columns(root, n)
    else:
        # Principal axes can fold a curved surface, and training does not unfold it. The directions that
        # tell the environments apart seldom do, but they need shifts in mean. The better fit decides.
        starts = discriminants(sample.mean(1), variances, axes, n), axes[:, -n:]
        reduction = min(
            (_autoencoder(standard, start, root, stage) for start in starts), key=lambda fit: fit[1]
        )[0]
    reduction.mean.copy_(mean)
    reduction.scale.copy_(scale)
    return reduction.requires_grad_(False)


def polished(reduction: Reduction, rows: Rows, stage: Stage) -> Reduction:
    """Train an autoencoder further. A short run tells the better start, so only that one needs a long run."""
    if not isinstance(reduction, Autoencoder):
        return reduction
    single = deepcopy(reduction).float().requires_grad_()
    _train(single, replace(rows, values=reduction.standardise(rows.values)), stage)
    reduction.load_state_dict(dict(single.named_parameters()), strict=False)
    return reduction


def unexplained(reduction: Reduction, rows: Rows) -> list[float]:
    """What the reduction loses of each column on these rows, as a share of its variance within environments."""
    standard = reduction.standardise(rows.values)
    lost = (reduction.decode(reduction.encode(standard)) - standard).square().mean(0)
    return (lost / within_variances(standard, rows)).tolist()


def within_variances(standard: Tensor, rows: Rows) -> Tensor:
    squares = [x.var(-1, correction=0) * x.shape[-1] for x in rows.by_environment(standard.T)]
    return (torch.stack(squares).sum(0) / len(standard)).clamp(min=PLANE_TOLERANCE)


def _choose_columns(root: Tensor, n: int) -> Reduction:
    """Whole columns, not principal axes: the flow starts by undoing each column's own response curve."""
    weighted = root.norm(dim=1, keepdim=True) * root
    weighted = weighted * torch.linspace(1, 1 - 1e-6, root.shape[1]).to(
        root
    )  # of equal columns, take the first
    kept = sorted(scipy.linalg.qr(weighted.cpu().numpy(), mode="r", pivoting=True)[1][:n].tolist())
    reduction = Reduction(root.shape[1], n).to(root)
    reduction.down.zero_()[kept, range(n)] = 1
    reduction.up.copy_(torch.linalg.solve(root[:, kept].T @ root[:, kept], root[:, kept].T @ root))
    return reduction


def _autoencoder(rows: Rows, start: Tensor, root: Tensor, stage: Stage) -> tuple[Reduction, float]:
    """Train from the projection on the (d, n) directions ``start``. Return it with its held-out error."""
    basis = torch.linalg.qr(start).Q
    variances, axes = torch.linalg.eigh((root @ basis).T @ (root @ basis))
    whitening = basis @ axes / variances.clamp(min=PLANE_TOLERANCE).sqrt()
    autoencoder = Autoencoder(*start.shape).to(start.device)
    autoencoder.down.copy_(whitening)
    autoencoder.up.copy_((root @ whitening).T @ root)
    error = _train(autoencoder, rows, stage)
    return autoencoder.double(), error


def _train(autoencoder: Reduction, rows: Rows, stage: Stage) -> float:
    rows = replace(rows, values=rows.values.float())
    training, held_out = rows[~rows.held_out], rows[rows.held_out]

    def log_error(x: Tensor) -> Tensor:
        return (autoencoder.decode(autoencoder.encode(x)) - x).square().mean().log()

    def loss() -> Tensor:
        return log_error(training.batch(max(1, BATCH // len(rows.sizes))))

    return train(autoencoder, loss, lambda: log_error(held_out.values), stage).item()
