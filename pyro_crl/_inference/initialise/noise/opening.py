"""Where the fit of noisy instruments starts: at the directions that tell the environments apart."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._model.encoder import AXES
from ...._model.noisy import Variational
from ...._model.own_noise import Noise
from ...program import variational
from ...rows import Rows
from ..axes import discriminants, principal_axes
from ..heaps import Clipping, clamps_of

SAMPLE_ROWS = 24_000  # over all environments; a budget
LEAST_NOISE = 1e-3  # a tolerance, in standard deviations of a column, which keeps its likelihood bounded
FIRST_NOISE = 0.1  # in the same units: the least that the fit starts from


def opening(given: Rows, rows: Rows, n: int, law: Noise | None, clipping: Clipping) -> Variational:
    """A linear model in float32, from ``rows`` with the missing values filled. Environments count alike."""
    clamps, limits = clamps_of(given), clipping.limits
    clamps = clamps.where((clamps[:, None] != limits).all(1), torch.nan)  # such a column is wholly clipped
    sample = rows.sample(SAMPLE_ROWS)
    x = torch.where(clamps.isnan()[:, None], sample, torch.nan)
    mean = x.nanmean((0, 1)).nan_to_num()
    x = (x - mean).nan_to_num()
    scale = x.square().mean((0, 1)).sqrt()
    scale = torch.where(scale > 0, scale, 1)
    x /= scale

    first, axes = _first_directions(x, clamps.isnan().all(0), n), principal_axes(_within(x))[1]
    x = x.flatten(0, 1)
    codes = x @ first
    up = codes.T @ x / len(x)
    rest = axes[:, -AXES:] - first @ up @ axes[:, -AXES:]

    model = variational(len(clamps), len(mean), n, law, limits, clipping.effects).to(x.device)
    with torch.no_grad():
        model.encoder.down.copy_(torch.cat([first, rest / (x @ rest).std(0).max().clamp(min=LEAST_NOISE)], 1))
        model.instruments.linear.copy_(pad(up.T, (0, 1)))
        model.instruments.noise[0, :, 0] = (x - codes @ up).std(0).clamp(min=FIRST_NOISE).log()
        model.instruments.floor.copy_(_resolution(x))
        model.instruments.clamped.copy_(clamps.isfinite())
        model.instruments.clamps.copy_(((clamps - mean) / scale).nan_to_num())
    model.mean, model.scale = mean, scale
    return model


def _within(x: Tensor) -> Tensor:
    """(E, rows, d) values as a root of their covariance within environments."""
    return (x - x.mean(1, keepdim=True)).flatten(0, 1) / x[..., 0].numel() ** 0.5


def _first_directions(x: Tensor, free: Tensor, n: int) -> Tensor:
    """(d, n), whitened. A clamp would pass for the effect of an intervention, so only ``free`` columns count."""
    free = free | (free.sum() < max(n, len(free) / 2))
    x = x[..., free]
    directions = discriminants(x.mean(1), *principal_axes(_within(x)), n)
    spreads, turn = torch.linalg.eigh((x.flatten(0, 1) @ directions).T.cov().reshape(n, n))
    return x.new_zeros(len(free), n).index_put_((free,), directions @ turn / spreads.clamp(min=1e-12).sqrt())


def _resolution(x: Tensor) -> Tensor:
    """Each column's least noise. Rounded values, or a heap of zeros, would otherwise get an infinite density."""
    steps = []
    for column in x[:: 1 + len(x) // 4096].T:
        levels, counts = column.unique(return_counts=True)
        gaps = levels.diff()
        steps.append((counts[:-1] + counts[1:]).to(gaps) @ gaps / (2 * len(column)))
    return (torch.stack(steps) / 12**0.5).clamp(min=LEAST_NOISE)
