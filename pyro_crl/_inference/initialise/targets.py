"""Finding each environment's targets: first without a graph, then given one.

Write the latents' noise terms as ε = B y + c, standard normal where nothing is changed. An intervention on the
set S leaves the other terms as they are, and gives ε_S some Gaussian law given those. That holds whatever the
graph, so B and the targets can be found before any graph is.
"""

from dataclasses import replace

import scipy.linalg
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.distributions import MultivariateNormal, kl_divergence
from torch.nn.functional import pad

from ..layout import Layout
from ..moments import Moments
from .bfgs import minimise

STARTS = 12  # a budget, as each choice of targets is a local optimum
STEPS = 200  # of BFGS; a budget
MOVES = 12  # a budget: environments that are tried on an untargeted latent
TOLERANCE = 0.01  # nats, which changes the odds of a target by 1%
# A threshold: so few rows are never discounted, as chance outweighs the flow's error in them.
TRUSTED_ROWS = 100


def find_targets(moments: Moments, layout: Layout, discount: float) -> tuple[Layout, Tensor]:
    """The best targets on the first flow, and for each flow the (n, n + 1) head that they suggest.

    A frozen flow's error looks like a further target, so rows count as if there were ``discount`` times fewer.
    """
    mean, covariance = moments.gaussians()
    rows = _discounted(moments, discount)
    layout = layout.choosing(_unmix(mean[0], covariance[0], rows, layout)[1])[0]
    return layout, _heads(mean, covariance, rows, layout)


def cover_targets(moments: Moments, layout: Layout, discount: float) -> tuple[Layout, Tensor] | None:
    """As above, but each latent without an environment takes the best of those that share another latent.

    None if no latent lacks one, or too few can be spared.
    """
    mean, covariance = moments.gaussians()
    rows, missed = _discounted(moments, discount), (~layout.targets.any(0)).nonzero()[:, 0].tolist()
    for latent in missed:
        alone = (layout.candidates.sum(1) == 1) & layout.candidates[:, latent]
        moves = [
            replace(layout, choice=torch.where(layout.groups == group, alone.int().argmax(), layout.choice))
            for group in layout.groups[
                layout.targets.any(1) & layout.log_prior[:, alone].isfinite()[:, 0]
            ].unique()
        ]
        moves = [move for move in moves if (move.targets.any(0) >= layout.targets.any(0)).all()][:MOVES]
        if not moves:
            return None
        layout = min(moves, key=lambda move: _unmix(mean[0], covariance[0], rows, _held(move))[2])
    layout = layout.choosing(layout.choice)[0]
    return (layout, _heads(mean, covariance, rows, layout)) if missed else None


def without_the_unchanged(moments: Moments, layout: Layout, discount: float) -> Layout:
    """Rule out a target, where that is allowed, for environments whose Gaussian is much like the observational one."""
    if layout.observational is None:
        return layout
    mean, covariance = (x[0] for x in moments.gaussians())
    each = MultivariateNormal(mean[..., 0], covariance)
    usual = MultivariateNormal(mean[layout.observational, :, 0], covariance[layout.observational])
    rows, none = _discounted(moments, discount), ~layout.candidates.any(1)
    may_be_null = layout.log_prior[:, none].isfinite()[:, 0]
    unchanged = may_be_null & (rows * kl_divergence(each, usual) < _cost(layout.n, rows))
    return replace(layout, log_prior=torch.where(unchanged[:, None], none.to(rows).log(), layout.log_prior))


def noise_terms(moments: Moments, layout: Layout, discount: float) -> Tensor:
    """B on the first flow, for the layout's own targets."""
    mean, covariance = moments.gaussians()
    return _unmix(mean[0], covariance[0], _discounted(moments, discount), _held(layout))[0]


def _discounted(moments: Moments, discount: float) -> Tensor:
    sizes = moments.scatter[0, :, -1, -1]
    return sizes.minimum((sizes.max() / discount).clamp(min=TRUSTED_ROWS))


def _cost(n: int, rows: Tensor) -> Tensor:
    """Of a target: BIC's, for its regression on the other noise terms."""
    return (n + 2) / 2 * rows.log()


def _held(layout: Layout) -> Layout:
    return replace(layout, log_prior=layout.certain)


def to_latents(noise: Tensor, covariance: Tensor, layout: Layout) -> Tensor:
    """The (n, n) map to the latents, from B and each environment's covariance.

    A target is the part of its noise term that the other terms don't predict, in its own environment.
    """
    precision = (noise @ covariance @ noise.T).inverse()[layout.anchors, torch.arange(layout.n)]
    return torch.where(layout.anchors[:, None] < 0, noise, precision @ noise)


def _heads(means: Tensor, covariances: Tensor, rows: Tensor, layout: Layout) -> Tensor:
    heads = [
        to_latents(_unmix(mean, covariance, rows, _held(layout))[0], covariance, layout)
        for mean, covariance in zip(means, covariances, strict=True)
    ]
    return pad(torch.stack(heads), (0, 1))


def _unmix(mean: Tensor, covariance: Tensor, rows: Tensor, layout: Layout) -> tuple[Tensor, Tensor, float]:
    """The best B of several starts, with the targets summed out; each environment's best candidate; the loss."""
    n, reference = layout.n, slice(None) if layout.observational is None else [layout.observational]
    whitening = torch.linalg.cholesky(covariance[reference].mean(0)).inverse()
    mean, covariance = whitening @ (mean - mean[reference].mean(0)), whitening @ covariance @ whitening.T
    members = layout.groups.bincount()[layout.groups]
    precision = covariance.inverse()
    cost = _cost(n, rows)[:, None] * layout.candidates.sum(1)

    def scores(matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The (K, E) log-likelihood a row without targets, and the (K, E, T) scores of the candidates."""
        linear, offset = matrix[:, None, :, :n], matrix[:, None, :, n:]
        square = (linear @ covariance * linear).sum(-1) + (linear @ mean + offset)[..., 0].square()
        inverse = torch.linalg.inv_ex(linear)[0]
        gains = _gains(square, inverse.mT @ precision @ inverse, layout.candidates)
        unchanged = torch.linalg.slogdet(linear)[1] - square.sum(-1) / 2
        return unchanged, layout.weigh(rows[:, None] * gains - cost)

    def loss(flat: Tensor, _: Tensor | None = None) -> Tensor:
        unchanged, candidates = scores(flat.view(-1, n, n + 1))
        return -(rows * unchanged + candidates.logsumexp(-1) / members).sum(-1) / rows.sum()

    starts = pad(_starts(mean, covariance, precision, rows, layout), (0, 1)).flatten(1)
    ends = minimise(loss, starts, TOLERANCE / rows.sum().item(), STEPS)
    best = ends[loss(ends).nan_to_num(torch.inf).argmin()].view(1, n, n + 1)
    return best[0, :, :n] @ whitening, scores(best)[1][0].argmax(-1), loss(best).item()


def _gains(square: Tensor, precision: Tensor, candidates: Tensor) -> Tensor:
    """What freeing each set of up to two noise terms gains a row: ½ (Σ E[ε²] − |S| + log det Σ⁻¹_SS)."""
    diagonal = precision.diagonal(dim1=-2, dim2=-1)
    gains = (square - 1 + diagonal.log()) @ candidates.T.to(square) / 2
    i, j = candidates[candidates.sum(1) == 2].nonzero()[:, 1].view(-1, 2).T
    overlap = (-precision[..., i, j].square() / (diagonal[..., i] * diagonal[..., j])).log1p() / 2
    return gains + pad(overlap, (len(candidates) - len(i), 0))


def _starts(mean: Tensor, covariance: Tensor, precision: Tensor, rows: Tensor, layout: Layout) -> Tensor:
    """Rotations of the whitened rows, each built from the directions that some environments changed."""
    n, second = layout.n, covariance + mean @ mean.mT

    def gains(directions: Tensor) -> Tensor:
        spreads = [(directions @ matrix * directions).sum(-1) for matrix in (second, precision)]
        return (spreads[0] - 1 + spreads[1].log()) / 2

    # A shift in mean points along the target's noise term b. Without one, the covariance moves by b aᵀ + a bᵀ.
    values, axes = torch.linalg.eigh(covariance)
    low, high = (axes[..., k] * (values[:, k, None] - 1).abs().sqrt() for k in (0, -1))
    guesses = torch.stack([mean[..., 0], (mean - mean[layout.groups])[..., 0], high + low, high - low], 1)
    guesses = guesses + 1e-6 * torch.randn_like(guesses)
    guesses = guesses / guesses.norm(dim=-1, keepdim=True)
    gain = gains(guesses).clamp(min=0)
    whole = (second.diagonal(dim1=-2, dim2=-1).sum(-1) - n - values.log().sum(-1)).clamp(min=1e-6) / 2
    merit = (rows[:, None] * gain).log1p() * (gain / whole[:, None]) ** 2

    known = (layout.log_prior == 0).to(rows) @ layout.candidates.to(rows)  # the sole candidate
    starts = []
    for spread in torch.linspace(0, 1, STARTS).tolist():
        weighted = guesses * (merit * (spread * torch.randn_like(merit)).exp())[..., None]
        basis = torch.as_tensor(scipy.linalg.qr(weighted.view(-1, n).T.cpu().numpy(), pivoting=True)[0].T).to(
            mean
        )
        suits = (rows[:, None] * known).T @ gains(basis)
        starts.append(basis[linear_sum_assignment(suits.cpu().numpy(), maximize=True)[1]])
    return torch.stack(starts)
