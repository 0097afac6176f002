"""How a screen's h factors follow a row's code, which has n values, and its background, which has the other k.

    factors = Θ (code, 1, cos(Ω code + b)) + R background

So the codes lie on a smooth surface among the factors. The background has one law in every environment: a mixture of
normals, one for each state that a row may be in, with mean 0 and covariance I in all. Were it normal, a latent's
surface would bend to follow the clusters that real backgrounds have.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

STEPS, STEP_LENGTHS = 5, (1.0, 0.4, 0.1, 0.0)  # a budget of the Gauss-Newton search for a row's code


@dataclass(frozen=True)
class Evidence:
    """What rows say of their factors u: the log-likelihood slope·u − ½ u·information·u, in float64."""

    slope: Tensor
    information: Tensor

    def log_likelihood(self, u: Tensor) -> Tensor:
        """Of (rows, candidates, h) values, or of the same (candidates, h) for every row."""
        return ((self.slope[:, None] - u @ self.information / 2) * u).sum(-1)

    def without(self, loadings: Tensor) -> Self:
        """With a standard normal variable integrated out, which adds to the factors by these (h, k) loadings."""
        shared = self.information @ loadings
        gain = shared @ (loadings.T @ shared + torch.eye(loadings.shape[1]).to(loadings)).inverse()
        slope = self.slope - (gain @ (self.slope @ loadings)[..., None])[..., 0]
        return type(self)(slope, self.information - gain @ shared.mT)

    def along(self, u: Tensor, slopes: Tensor) -> Self:
        """What they say of a step from (rows, h) factors, in directions with these (rows, h, ·) slopes."""
        left = self.slope - (self.information @ u[..., None])[..., 0]
        return type(self)((left[:, None] @ slopes)[:, 0], slopes.mT @ self.information @ slopes)


def features(code: Tensor, frequencies: Tensor) -> Tensor:
    code = pad(code, (0, 1), value=1.0)
    return torch.cat([code, (code @ frequencies.T).cos()], -1)


class Surface(nn.Module):
    """Point estimates, in float64.

    Attributes:
        weights, frequencies, background: Θ, (Ω, b) and R.
        state_logits, state_means, state_scales: of each state.
        state_root: (k, k), which a state's scale turns into the root of its covariance.
        spread: (n, n), the covariance of the centred normal prior under which a lone row's code is estimated.
        starts: (·, n) codes, from the best of which that estimate is searched.
    """

    weights: Tensor
    frequencies: Tensor
    background: Tensor
    state_logits: Tensor
    state_means: Tensor
    state_scales: Tensor
    state_root: Tensor
    spread: Tensor
    starts: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, value in buffers.items():
            self.register_buffer(name, value.detach().double().clone())

    @property
    def n(self) -> int:
        return len(self.spread)

    def forward(self, code: Tensor, background: Tensor | None = None) -> Tensor:
        """The factors. The background is 0 unless it is given."""
        factors = features(code, self.frequencies) @ self.weights.T
        return factors if background is None else factors + background @ self.background.T

    def slopes(self, code: Tensor) -> Tensor:
        """(rows, h, n)."""
        sines = (pad(code, (0, 1), value=1.0) @ self.frequencies.T).sin()
        each = self.weights[:, self.n + 1 :].T[..., None] * self.frequencies[:, None, :-1]
        return self.weights[:, : self.n] - torch.tensordot(sines, each, 1)

    @property
    def reach(self) -> Tensor:
        """(h, h): the second moments of the factors, under the prior of a lone row."""
        on, linear = self(self.starts), self.weights[:, : self.n]
        return (
            on.T @ on / len(on) + linear @ self.spread @ linear.T
        ) / 2 + self.background @ self.background.T

    def code(self, evidence: Evidence) -> Tensor:
        """Each row's posterior mode, from evidence that has the background integrated out as a normal."""
        precision, each = self.spread.inverse(), torch.arange(len(evidence.slope), device=self.spread.device)

        def best(codes: Tensor) -> Tensor:
            heights = evidence.log_likelihood(self(codes)) - (codes @ precision * codes).sum(-1) / 2
            return codes.expand(len(each), -1, -1)[each, heights.argmax(1)]

        code, lengths = best(self.starts), precision.new_tensor(STEP_LENGTHS)[:, None]
        for _ in range(STEPS if self.n else 0):
            local = evidence.along(self(code), self.slopes(code))
            step = torch.linalg.solve(
                local.information + precision, (local.slope - code @ precision)[..., None]
            )
            code = best(code[:, None] + lengths * step.mT)
        return code

    def posterior(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """The (rows, h) mean and the covariance of the code and then the background."""
        code, k = self.code(evidence.without(self.background)), self.background.shape[1]
        slopes = torch.cat([self.slopes(code), self.background.expand(len(code), -1, -1)], 2)
        local, precision, start = evidence.along(self(code), slopes), self.precision, pad(code, (0, k))
        covariance = (local.information + precision).inverse()
        return start + (covariance @ (local.slope - start @ precision)[..., None])[..., 0], covariance

    @property
    def precision(self) -> Tensor:
        """Of that posterior's prior."""
        return torch.block_diag(self.spread.inverse(), torch.eye(len(self.state_root)).to(self.spread))


class Background(dist.TorchDistribution):
    """The mixture over states. Unlike torch's own, it may have no dimensions."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}
    support = dist.constraints.real_vector

    def __init__(self, surface: Surface, batch_shape: Sequence[int] = ()) -> None:
        self.surface = surface
        super().__init__(torch.Size(batch_shape), surface.state_root.shape[:1], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Background":  # type: ignore[override]
        return Background(self.surface, batch_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        surface = self.surface
        state = dist.Categorical(logits=surface.state_logits).sample((*sample_shape, *self.batch_shape))
        means = surface.state_means[state]
        return means + surface.state_scales[state, None] * torch.randn_like(means) @ surface.state_root.T

    def log_prob(self, value: Tensor) -> Tensor:
        surface, (k,) = self.surface, self.event_shape
        white = (value[..., None, :] - surface.state_means) @ surface.state_root.inverse().T
        each = white.square().sum(-1) / surface.state_scales**2 / 2 + k * surface.state_scales.log()
        constant = surface.state_root.slogdet()[1] + k * math.log(2 * math.pi) / 2
        return (surface.state_logits.log_softmax(0) - each).logsumexp(-1) - constant
