"""How far each column's signal is from a plane: the prior on that, and what it leaves of the mixing in doubt.

Each column's bend has a scale of its own, whose logarithm has a flat prior. So a column that needs no bend keeps none,
however much others need. A latent that straight columns measure is then known as well as they are.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...moments import nearest_plane

# The least scale of a bend's prior, in standard deviations of its column within environments.
LEAST_BEND = 0.01
BEND_PARAMETERS = 1.5  # times √rows: the effective number of parameters in a column's bend
AMPLITUDE = 3.0  # of the prior's smooth random function, over that function's distance from a plane


def bend_penalty(squares: Tensor, rows: int) -> Tensor:
    """The negative log-prior a row, of (d,) mean square bends whose scales are integrated out."""
    return BEND_PARAMETERS / rows**0.5 * (squares + LEAST_BEND**2).log().sum() / 2


@dataclass(frozen=True)
class Bends:
    """Of the fitted signal.

    Attributes:
        slopes: (d, n), those of the nearest plane.
        squares: (d,), each column's mean square distance from it.
        possible: (d,), that distance, with what noise could hide.
        spreads: (d,), the signal's standard deviations.
    """

    slopes: Tensor
    squares: Tensor
    possible: Tensor
    spreads: Tensor

    @classmethod
    def of(cls, codes: Tensor, signal: Tensor, noise: Tensor, rows: int) -> Self:
        """From a sample of codes and their signal, the (d,) variance of the noise, and the number of all rows."""
        slopes, bends = nearest_plane(codes, signal)
        squares = bends.square().mean(0)
        # A bend b gains b² / (2 noise) a row, and the penalty's logarithm rises by about 2.
        hidden = 4 * BEND_PARAMETERS / rows**0.5 * noise
        return cls(slopes, squares, (squares + hidden).sqrt(), signal.std(0))

    def amplitudes(self, axes: Tensor) -> Tensor:
        """How far each of (n, n) linear functions of the code may be bent, as a share of its spread, up to 1.

        It follows the bends of the columns that measure that function.
        """
        slopes = self.slopes @ axes.to(self.slopes).inverse() / self.possible[:, None]
        shares = (torch.linalg.pinv(slopes) * slopes.T).abs()
        return (AMPLITUDE * (shares @ self.possible) / (shares @ self.spreads)).clamp(max=1)
