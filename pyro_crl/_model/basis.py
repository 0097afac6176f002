"""The basis functions of the library's terms.

They are cos(π k σ(x)), for the logistic function σ of a standardised value x, so they level off where rows are few.
Each is centred, and in a mean it is also uncorrelated with x. So an edge's weight remains its average slope, and a
curve can't stand in for it.

Saved fits hold coefficients of these functions: a change to them is a change of the file format.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from .noise_shapes import BINS, BOUND, SplineNoise

SIZE = 8  # functions in a term; a budget, which allows up to four waves across a parent's range
ROUGHNESS = 1.25  # the prior scale of cosine k falls as this power of k
# Of the prior on a log-scale or a log-slope, relative to a mean's. At 1, typical scales would vary e²-fold.
LOG_AMPLITUDE = 0.5
# The two factors of each function of two parents: the number of a cosine, or 0 for x itself.
MEAN_PAIRS = ((0, 0), (1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (3, 1), (3, 3))
SCALE_PAIRS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (3, 1), (2, 3), (3, 2))
LOW = 5  # of the functions that ``cosines`` gives, those that these factors take


class Role(IntEnum):
    MEAN = 0
    SCALE = 1
    JOINT_MEAN = 2
    JOINT_SCALE = 3
    SHAPE = 4
    TARGET_SHAPE = 5  # added to the usual shape, in any intervention on the child


def cosines(x: Tensor) -> tuple[Tensor, Tensor]:
    """(1, x, the cosines) of (..., rows) values, and their slopes. Rows stay last, which is far faster."""
    x = x[..., None, :]
    share, frequencies, one = (
        x.sigmoid(),
        math.pi * torch.arange(1, SIZE + 1, dtype=x.dtype, device=x.device)[:, None],
        torch.ones_like(x),
    )
    angles = share * frequencies
    slopes = angles.sin() * (frequencies * (share * (share - 1)))
    return torch.cat([one, x, angles.cos()], -2), torch.cat([0 * one, one, slopes], -2)


@dataclass(frozen=True)
class Basis:
    """The basis functions, scaled so that standard normal coefficients give a term a mean square of 1, or of less."""

    factors: (
        Tensor  # (4, 2, SIZE, SIZE + 2): for each role with parents, the two factors in terms of ``cosines``
    )
    shape: Tensor  # (SIZE, knots)
    squares: Tensor  # (6, SIZE, SIZE): the functions' mean products
    spline: SplineNoise


@cache
@torch.inference_mode(False)
def basis_on(device: torch.device, dtype: torch.dtype) -> Basis:
    """Means are over a standard normal x."""
    x = torch.linspace(-6, 6, 241, dtype=torch.float64, device="cpu")
    raw = cosines(x)[0].T
    products = raw.T @ (raw * (-x.square() / 2).softmax(0)[:, None])

    def unit(without: list[int]) -> Tensor:
        """x and the cosines, less their regressions on these, with a mean square of 1."""
        rows = torch.eye(SIZE + 2).to(x)[1:]
        rows[1:, without] -= products[2:, without]
        return rows / (rows @ products * rows).sum(1, keepdim=True).sqrt()

    decay = torch.arange(SIZE + 1).to(x).clamp(min=1)[:, None] ** -ROUGHNESS
    curved, centred, one = decay * unit([0, 1]), decay * unit([0]), torch.eye(SIZE + 2).to(x)[[0] * SIZE]
    joint = [centred[x.new_tensor(pairs).long().T] for pairs in (MEAN_PAIRS, SCALE_PAIRS)]
    factors = torch.stack([torch.stack([curved[1:], one]), torch.stack([centred[1:], one]), *joint])
    squares = (factors @ products @ factors.mT).prod(1)
    gains = x.new_tensor([1, LOG_AMPLITUDE] * 2) / squares.diagonal(dim1=1, dim2=2).sum(1).sqrt()
    factors[:, 0] *= gains[:, None, None]
    squares = (squares * gains[:, None, None] ** 2)[[0, 1, 2, 3, 1, 1]]

    spline = SplineNoise().to(x)
    knots = cosines(torch.linspace(-BOUND, BOUND, BINS + 1).to(x))[0]
    shape = factors[Role.SCALE, 0] @ knots / spline.smoother.sum(1)
    factors, shape, squares = (each.to(device, dtype) for each in (factors, shape, squares))
    return Basis(factors, shape, squares, spline.to(device, dtype))
