"""Fitting a screen's surface by SVI, to estimates of the factors of the panel's rows.

The codes have a prior that needs no graph. A linear map takes them to the latents' noise terms, which are standard
normal. A perturbed row keeps those, but for its target's, which is normal given the others. What the others don't
predict of it is the latent. The surface is returned for codes that are those noise terms, each in
units of its estimates' spread.

The background is straight, and causes no latent. A factor of which that is untrue would draw the codes towards itself,
and fake edges. It is a latent without an experiment, and gets a code of its own.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from ..._model.escapes import log_odds_of
from ..._model.perceptron import WIDTH, Perceptron
from ..._model.residual import amplitude_scales, random_frequencies
from ..._model.surface import Surface, features
from ..moments import nearest_plane
from ..rows import Rows
from ..training import Stage, train

COSINES_A_LATENT, MOST_COSINES, STATES, STARTS, BATCH = 16, 128, 16, 256, 384  # budgets
AMPLITUDE = 1.0  # of the prior on the surface's curve, in standard deviations of a factor
STATE_SCALE = 0.3  # of the first means of the states, likewise
REACH = 0.2  # the share of its experiments' squared shift that a lone row's prior adds to a code's variance
CODE_TOLERANCE = 0.08  # nats a row, by which fits differ by chance. A further code must gain more
CLIP = 10.0  # standard deviations, so that no lone estimate sways the surface


@dataclass(frozen=True)
class Estimated:
    """The estimates of N rows' factors. Each has an error whose covariance is its ``size`` times ``error``."""

    factors: Tensor
    sizes: Tensor
    error: Tensor


@dataclass(frozen=True)
class FittedSurface:
    """With what the graph's first estimate needs.

    Attributes:
        unmixing: (n, n), from the noise terms to the latents.
        ratios: (n,), of those terms to the codes.
    """

    surface: Surface
    unmixing: Tensor
    ratios: Tensor

    @property
    def has_background(self) -> bool:
        """Whether there is a factor of which the latents explain less than half."""
        return bool((torch.linalg.svdvals(self.surface.background).square() > 0.5).any())


def fit_surface(
    estimated: Estimated,
    members: list[Tensor],
    targets: Tensor,
    means: Tensor,
    covariance: Tensor,
    spare: int,
    stage: Stage,
) -> FittedSurface:
    """For P environments: the places of their rows, their (P, n) targets, and a linear fit's means and covariance.

    Up to ``spare`` further codes are added, for as long as each raises the held-out ELBO.
    """
    values = torch.cat([estimated.factors, estimated.sizes[:, None]], 1)
    rows, turn = (
        Rows.split([values[places] for places in members]),
        torch.eye(len(estimated.error)).to(values),
    )
    model = _Model(rows.values[:, :-1], estimated.error, targets, means, covariance)
    loss, starts = _train(model, rows, stage), rows.batch(-(-STARTS // len(members))).flatten(0, 1)[:, :-1]
    for added in range(1, 1 + spare):
        if not model.fitted(starts, turn).has_background:
            break
        wider = turn @ model.attraction(rows.values[:, :-1] @ turn)
        turned = replace(rows, values=rows.values @ torch.block_diag(wider, wider.new_ones(1)))
        rival = _Model(
            turned.values[:, :-1],
            wider.T @ estimated.error @ wider,
            pad(targets, (0, added)),
            pad(means, (0, added)),
            torch.block_diag(covariance, torch.eye(added).to(covariance)),
        )
        own = _train(rival, turned, stage.named("SVI with a further latent"))
        if own > loss - CODE_TOLERANCE:
            break
        model, loss, turn = rival, own, wider
    return model.fitted(starts, turn)


def _train(model: "_Model", rows: Rows, stage: Stage) -> float:
    """Returns the held-out loss."""
    fitted, held_out = rows[~rows.held_out], rows[rows.held_out]
    noise = torch.randn(len(held_out.values), model.n).to(rows.values)

    def loss() -> Tensor:
        places = torch.randint(len(fitted.values), (BATCH,), device=noise.device)
        elbo = model.elbo(fitted.values[places], fitted.environment[places])
        return -elbo.mean() - model.log_prior() / len(fitted.values)

    def held_out_loss() -> Tensor:
        return -model.elbo(held_out.values, held_out.environment, noise).mean()[None]

    return train(model, loss, held_out_loss, stage).item() if len(model.eye) else 0.0


def _parameter(values: Tensor) -> nn.Parameter:
    """As the optimiser takes it."""
    return nn.Parameter(torch.atleast_2d(values)[None].clone(), requires_grad=values.numel() > 0)


class _Model(nn.Module):
    """With its guide. Factors are in units of their spread, and the background has the first k of its ``axes``."""

    def __init__(self, u: Tensor, error: Tensor, targets: Tensor, means: Tensor, covariance: Tensor) -> None:
        super().__init__()
        h, n, eye = len(error), len(covariance), torch.eye(len(error)).to(u)
        self.n, self.eye, self.targets, self.scale = n, eye, targets, u.square().mean(0).sqrt()
        self.whitening = torch.linalg.cholesky(error / self.scale.outer(self.scale)).inverse()
        self.frequencies = random_frequencies(
            eye.new_zeros(n, n + 1).fill_diagonal_(1), min(COSINES_A_LATENT * n, MOST_COSINES)
        )
        self.amplitude = amplitude_scales(u.new_tensor([AMPLITUDE]), len(self.frequencies))
        self.linear, self.cosines = (
            _parameter(pad(eye[:, :n], (0, 1))),
            _parameter(u.new_zeros(h, len(self.frequencies))),
        )
        self.first_axes, spreads, _ = torch.linalg.svd((self.whitening / self.scale)[:, n:])
        self.turn, self.log_spreads = _parameter(0 * eye), _parameter(spreads.log())
        self.state_means = _parameter(STATE_SCALE * torch.randn(STATES, h - n).to(u))
        self.states = _parameter(u.new_zeros(2, STATES))  # their logits, and the logarithms of their scales
        self.log_error = _parameter(u.new_zeros(1))

        scale, covariance = self.scale[:n], covariance / self.scale[:n].outer(self.scale[:n])
        shifts = means / scale / (-log_odds_of(u.new_zeros(()))).sigmoid()
        self.to_noise = _parameter(covariance.diagonal().rsqrt().diag())
        self.means = _parameter(shifts * covariance.diagonal().rsqrt())
        self.log_scales, self.regressions = _parameter(0 * shifts), _parameter(0 * covariance)
        self.escapes = _parameter(u.new_zeros(len(targets)))

        signal = torch.block_diag(
            covariance + REACH * shifts.square().amax(0).diag(),
            eye[n:, n:] / self.scale[n:] ** 2,
        )
        doubt = (signal.inverse() + self.whitening.T @ self.whitening).inverse()
        self.guide = _parameter((doubt @ self.whitening.T @ self.whitening)[:n])
        self.guide_root = _parameter(torch.linalg.cholesky(doubt[:n, :n]))
        self.correction = Perceptron(h, WIDTH, WIDTH, 2 * n).to(u).requires_grad_(n > 0)

    @property
    def weights(self) -> Tensor:
        return torch.cat([self.linear[0], self.amplitude * self.cosines[0]], 1)

    @property
    def axes(self) -> Tensor:
        """Orthonormal, by Cayley's transform."""
        skew, eye = (self.turn[0] - self.turn[0].T) / 4, self.eye
        return self.first_axes @ torch.linalg.solve_ex(eye + skew, eye - skew)[0]

    @property
    def unmixing(self) -> Tensor:
        """From the noise terms to the latents."""
        eye = self.eye[: self.n, : self.n]
        return eye - self.regressions[0] * (1 - eye)

    def _guess(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The guide's mean, and the logarithm of its scale."""
        if not self.n:
            return u[:, :0], u[:, :0]
        mean, log_scale = self.correction(u).chunk(2, 1)
        return mean + u @ self.guide[0].T, log_scale

    def elbo(self, values: Tensor, environment: Tensor, noise: Tensor | None = None) -> Tensor:
        """Of each row, up to a constant. Its last value is the size of its error."""
        u, errors = (values[:, :-1] / self.scale).clamp(-CLIP, CLIP), values[:, -1:] * self.log_error[0].exp()
        (mean, log_scale), root = self._guess(u), self.guide_root[0].tril()
        code = mean + log_scale.exp() * ((torch.randn_like(mean) if noise is None else noise) @ root.T)
        entropy = log_scale.sum(1) + root.diagonal().abs().log().sum() + self.n / 2

        left = (u - features(code, self.frequencies) @ self.weights.T) @ (self.whitening.T @ self.axes)
        (logits, log_scales), spreads = self.states[0], self.log_spreads[0].exp()
        along, across = left.tensor_split([spreads.shape[1]], 1)
        variances = errors[..., None] + (log_scales.exp()[:, None] * spreads).square()
        each = ((along[:, None] - self.state_means[0] * spreads).square() / variances + variances.log()).sum(
            -1
        )
        likelihood = (logits.log_softmax(0) - each / 2).logsumexp(1)
        likelihood = likelihood - (across.square() / errors + errors.log()).sum(1) / 2

        terms, log_odds = code @ self.to_noise[0].T, log_odds_of(self.escapes[0, 0])[environment]
        usual = self.to_noise[0].slogdet()[1] - terms.square().sum(1) / 2
        log_scales = self.log_scales[0, environment]
        own = (terms @ self.unmixing.T - self.means[0, environment]) / log_scales.exp()
        change = (((terms.square() - own.square()) / 2 - log_scales) * self.targets[environment]).sum(1)
        change = change + self._log_dets()[environment]
        return likelihood + entropy + usual + logsigmoid(log_odds).logaddexp(change + logsigmoid(-log_odds))

    def _log_dets(self) -> Tensor:
        """(P,), of each environment's map from noise terms to its own. They are 0 unless it has two targets."""
        return self.unmixing.where(self.targets[..., None], self.eye[: self.n, : self.n]).slogdet()[1]

    def log_prior(self) -> Tensor:
        standard = self.cosines, self.escapes, self.states[0, 1], self.regressions, self.log_scales
        return -torch.stack([each.square().sum() for each in standard]).sum() / 2

    @torch.no_grad()
    def attraction(self, factors: Tensor) -> Tensor:
        """(h, h): a rotation of the background's factors, whose first is then the one that most enters the codes."""
        terms = self._guess((factors / self.scale).clamp(-CLIP, CLIP))[0] @ self.to_noise[0].T
        slopes = nearest_plane(factors.double(), terms.double())[0][:, self.n :]
        return torch.block_diag(self.eye[: self.n, : self.n], torch.linalg.svd(slopes).Vh.T.to(factors))

    @torch.no_grad()
    def fitted(self, starts: Tensor, turn: Tensor) -> FittedSurface:
        """``starts`` are some rows' factors. ``turn`` takes the factors that were fitted to the screen's."""
        surface = self._surface(starts @ turn, turn)
        return FittedSurface(surface, self.unmixing.double(), self.to_noise[0].norm(dim=1).double())

    def _surface(self, starts: Tensor, turn: Tensor) -> Surface:
        (logits, log_scales), spreads = self.states[0], self.log_spreads[0].exp()
        shares, k = logits.softmax(0), spreads.shape[1]
        centre = shares @ self.state_means[0]
        means, eye = self.state_means[0] - centre, torch.eye(k).to(centre)
        root = torch.linalg.cholesky((shares * means.T) @ means + (shares @ (2 * log_scales).exp()) * eye)
        background, weights = torch.linalg.solve(self.whitening, self.axes[:, :k] * spreads), self.weights
        weights[:, self.n] += background @ centre
        sizes, targets = self.to_noise[0].norm(dim=1), self.targets
        back = self.to_noise[0].inverse() * sizes
        weights[:, : self.n] = weights[:, : self.n] @ back
        shifts = (self.means[0] * targets).square().sum(0) / targets.sum(0).clamp(min=1)
        return Surface(
            weights=turn * self.scale @ weights,
            frequencies=torch.cat([self.frequencies[:, :-1] @ back, self.frequencies[:, -1:]], 1),
            background=turn * self.scale @ background @ root,
            state_logits=logits,
            state_means=means @ root.inverse().T,
            state_scales=log_scales.exp(),
            state_root=root.inverse(),
            spread=((1 + REACH * shifts) / sizes**2).diag(),
            starts=self._guess((starts / self.scale).clamp(-CLIP, CLIP))[0] @ back.inverse().T,
        )
