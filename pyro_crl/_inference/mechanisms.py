"""The mechanisms of every graph that a posterior keeps, from the mode under the most probable one.

Each graph's linear part is a conjugate regression. Where a latent keeps its further terms, the response is the latent
that it would be without them: its linear mean, plus its noise term.
"""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._model import conjugate
from .._model.curved import Curved
from .._model.custom import PREFIX, Custom
from .._model.families import simplest_kind
from .._model.linear import LinearGaussian, LinearGuide
from .._model.mechanisms import Family, Kind, MechanismGuide
from .._model.own_terms import OwnTerms
from .laplace.expansion import Laplace
from .moments import Moments

ROWS = 40_000  # a budget


def fitted_mechanisms(
    mode: Laplace,
    head: Tensor,
    graphs: Tensor,
    asked: Kind | Literal["auto"],
    latents: Moments,
    targets: Tensor,
    panel: Tensor,
) -> tuple[Family, MechanismGuide]:
    """On the CPU, for the latents that an (n, n + 1) ``head`` rescales and shifts.

    ``latents`` has their moments in all environments, and ``panel`` the places of those that the mode was fitted to.
    """
    terms, n, (centre, slope) = mode.model.terms, len(head), mode.model.terms.units
    terms = replace(
        terms, units=torch.stack([head.diagonal() * centre + head[:, n], slope / head.diagonal()])
    )
    # A latent that loses a parent which its terms need becomes linear.
    lost = (~terms.acting(graphs)).to(head) @ torch.eye(n).to(head)[terms.child] > 0
    if (
        isinstance(terms, OwnTerms) and terms.gated
    ):  # so does one whose formula would read a new parent in full
        lost |= (graphs & ~graphs[0]).any(1)
    linear, curves = (
        _linear_parts(mode, head, graphs, lost, latents.scatter, targets, panel),
        mode.point.curves * ~lost[:, terms.child, None],
    )
    kind = simplest_kind(terms) if asked == "auto" else asked
    if isinstance(terms, OwnTerms):
        return _own(terms, linear, curves)
    if kind == "linear":
        return LinearGaussian(n), linear.cpu()
    family = Curved(kind, terms.to(head.cpu()))
    guide = family.guide(len(graphs), len(targets)).double()
    guide.load_state_dict(linear.state_dict() | {"curves": curves})
    return family, guide


def gain_over_linear(mode: Laplace) -> float:
    """What the terms add to a row's log-density, over the best linear Gaussian mechanisms of the same latents."""
    model, point, total, count = mode.model, mode.point, 0.0, 0
    if not len(model.terms):
        return 0.0
    parts = []
    for e, z, residual, _ in _residuals(mode):
        noise, log_slope, _ = model.terms.to_noise(residual, z, point.curves, model.targets[e])
        total, count = total + float((log_slope - noise.square() / 2).sum()), count + len(z)
        parts.append(residual)
    return total / count + float((torch.cat(parts).var(0).log() + 1).sum()) / 2


def _residuals(mode: Laplace) -> list[tuple[int, Tensor, Tensor, Tensor]]:
    """Of each environment: some latents, their residuals, and the slope of each in its own latent."""
    maps = mode.point.noise_maps(mode.model.targets)[:, 0, 0]
    return [
        (e, z, pad(z, (0, 1), value=1.0) @ maps[e].T, maps[e].diagonal())
        for e, z in mode.model.sample(mode.point, ROWS)
    ]


def _linear_parts(
    mode: Laplace, head: Tensor, graphs: Tensor, lost: Tensor, plain: Tensor, targets: Tensor, panel: Tensor
) -> LinearGuide:
    model, n = mode.model, len(head)
    guide, straightened = conjugate.posterior(plain, graphs, targets), plain.repeat(n, 1, 1, 1)
    for e, z, residual, slope in _residuals(mode) if len(model.terms) else ():
        noise = model.terms.to_noise(residual, z, mode.point.curves, model.targets[e])[0]
        rows = pad(z + ((noise - residual) / slope).diag_embed().movedim(1, 0), (0, 1), value=1.0)
        scatter = rows.mT @ rows * (plain[0, panel[e], -1, -1] / len(z))
        straightened[:, panel[e]] = Moments(scatter[None], head.new_zeros(1)).after(head[None]).scatter[0]
    for j in model.terms.child.unique().tolist():
        kept = (~lost[:, j]).nonzero()[:, 0]
        own = conjugate.posterior(straightened[j, None], graphs[kept], targets)
        guide.take(own, kept, j)
    return guide


def _own(terms: OwnTerms, linear: LinearGuide, curves: Tensor) -> tuple[Family, MechanismGuide]:
    family = Custom(type(terms.mechanism), terms.parents.shape[1])
    guide = family.guide(*linear.intervened_mean.shape[:2]).double().requires_grad_(False)
    weights, (centre, slope) = guide.weights, terms.units
    weights["direct"][:, :, 0], weights["direct"][:, :, 1, -1] = (
        linear.coefficients,
        -linear.log_precision[:, 0] / 2,
    )
    weights["intervened"].copy_(
        torch.stack([linear.intervened_mean, -linear.intervened_log_precision / 2], -1)
    )
    weights["units"].copy_(torch.stack([-slope.log(), centre]))
    for name, values in terms.weights(curves)[0].items():
        weights[PREFIX + name].copy_(values.reshape(weights[PREFIX + name].shape))
    return family, guide
