"""The mechanisms of every graph that a posterior keeps, from the mode under a probable one.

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
from .plain_noise import to_plain_noise

ROWS = 40_000  # a budget


def fitted_mechanisms(
    mode: Laplace,
    head: Tensor,
    graphs: Tensor,
    asked: Kind | Literal["auto"],
    scatter: Tensor,
    targets: Tensor,
    panel: Tensor,
) -> tuple[Family, MechanismGuide]:
    """On the CPU, for the latents that an (n, n + 1) ``head`` rescales and shifts.

    ``scatter`` is that of the mode's latents in all environments, and ``panel`` has the places of those that the mode
    was fitted to.
    """
    terms, n, (centre, slope) = mode.saturated.terms, len(head), mode.saturated.terms.units
    terms = replace(
        terms, units=torch.stack([head.diagonal() * centre + head[:, n], slope / head.diagonal()])
    )
    # A latent that loses a parent which its terms need becomes linear.
    lost = (~terms.acting(graphs)).to(head) @ torch.eye(n).to(head)[terms.child] > 0
    if (
        isinstance(terms, OwnTerms) and terms.gated
    ):  # so does one whose formula would read a new parent in full
        lost |= (graphs & ~mode.saturated.graph).any(1)
    linear, curves = (
        _linear_parts(mode, head, graphs, lost, scatter, targets, panel),
        mode.values["curves"] * ~lost[:, terms.child, None],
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
    terms, targets, total, count = mode.saturated.terms, mode.saturated.layout.targets, 0.0, 0
    if not len(terms):
        return 0.0
    parts = []
    for e, z, residual, _ in _residuals(mode):
        noise, log_slope, _ = terms.to_noise(residual, z, mode.values["curves"], targets[e])
        total, count = total + float((log_slope - noise.square() / 2).sum()), count + len(z)
        parts.append(residual)
    return total / count + float((torch.cat(parts).var(0).log() + 1).sum()) / 2


def _residuals(mode: Laplace) -> list[tuple[int, Tensor, Tensor, Tensor]]:
    """Of each environment: some latents, their residuals, and the slope of each in its own latent."""
    saturated, found = mode.saturated, []
    for e, z in enumerate(mode.unmixed.sample(ROWS)):
        own = saturated.space.of_environments(mode.values, saturated.layout.choice.new_tensor(e))
        scm = LinearGaussian(z.shape[1]).linear(own, saturated.graph, saturated.layout.targets[e, None])
        found.append((e, z, scm.to_noise(z, z)[0], scm.precision[0].sqrt()))
    return found


def _linear_parts(
    mode: Laplace, head: Tensor, graphs: Tensor, lost: Tensor, scatter: Tensor, targets: Tensor, panel: Tensor
) -> LinearGuide:
    terms, n = mode.saturated.terms, len(head)
    maps = torch.cat([head, torch.eye(n + 1).to(head)[n:]]) @ to_plain_noise(mode, scatter, targets, panel)
    plain = (maps @ scatter @ maps.mT)[None]
    guide, straightened = conjugate.posterior(plain, graphs, targets), plain.repeat(n, 1, 1, 1)
    for e, z, residual, slope in _residuals(mode) if len(terms) else ():
        noise = terms.to_noise(residual, z, mode.values["curves"], mode.saturated.layout.targets[e])[0]
        rows = pad(z + ((noise - residual) / slope).diag_embed().movedim(1, 0), (0, 1), value=1.0)
        rows = rows @ maps[panel[e]].T
        straightened[:, panel[e]] = rows.mT @ rows * (scatter[panel[e], -1, -1] / len(z))
    for j in terms.child.unique().tolist():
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
