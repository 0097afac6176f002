"""Priors that are not normal, and the continuous sites that set other sites' priors.

As in expectation propagation, each entry's normal is divided out of its approximate posterior, and its true prior is
multiplied in. That gives the entry a new normal, and corrects the evidence. The sites that set priors take Newton steps
on the corrected evidence.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, LogNormal, Normal, Transform

from ..._model.scale_mixtures import entries_of
from ..._model.sites import Sites
from ..traces import prior_sites
from .expansion import Laplace, coefficients_of

STEPS, NODES = 6, 31  # budgets: of the iteration, and of an entry's quadrature
LONGEST_STEP = 1.4  # on the real line. It halves a scale at most, which the nodes still resolve
TOLERANCE = (
    0.35  # the change on the real line, or in the logarithm of a normal's scale, under which the steps end
)


def refined(laplace: Laplace) -> tuple[Laplace, float]:
    """With such values and normals; and what the true priors add to the log-evidence under those normals."""
    for left in range(STEPS, -1, -1):
        correction, ratios, steps = _step(laplace)
        changes = torch.cat(
            [*(each.log().flatten() for each in ratios.values()), *map(Tensor.flatten, steps.values())]
        )
        if not left or not (changes.abs() > TOLERANCE).any():
            break
        transforms, values = laplace.saturated.space.transforms, laplace.values
        moved = {
            name: transforms[name](transforms[name].inv(values[name]) + step) for name, step in steps.items()
        }
        widths = {name: ratio * laplace.widths.get(name, 1.0) for name, ratio in ratios.items()}
        laplace = replace(laplace, values=values | moved, widths=laplace.widths | widths)
    return laplace, correction


@torch.enable_grad()
def _step(laplace: Laplace) -> tuple[float, Sites, Sites]:
    """The correction, the factors on the normals' scales, and the steps of the sites that set priors."""
    space, prior, values = laplace.saturated.space, laplace.prior, laplace.values
    marginal = laplace.marginal(prior)
    means = space.parts(*(each[0] for each in laplace.draw(prior, marginal, 0)))
    spreads = space.parts(
        *(each.sqrt() for each in marginal.variances(coefficients_of(marginal.likelihood, prior)))
    )
    centres, scales = space.parts(*prior.means), space.parts(*prior.scales)

    setting = {
        name: space.transforms[name].inv(values[name]).clone().requires_grad_() for name in space.scales
    }
    sites = prior_sites(
        laplace.saturated.model, values | {name: space.transforms[name](u) for name, u in setting.items()}
    )
    laws = {name: entries_of(sites[name]["fn"]) for name in space.transforms}
    total = sum(
        (_on_the_line(laws[name], space.transforms[name], u).sum() for name, u in setting.items()),
        marginal.likelihood.constant.new_zeros(()),
    )
    ratios = {}
    for name in (name for name in space.shapes if name not in space.mixtures):
        law, free = laws[name], scales[name] > 0
        if (
            isinstance(law, Normal | LogNormal) and not (law.loc + law.scale).requires_grad
        ) or not free.any():
            continue
        places, log_weights = (each.to(means[name]).view(-1, *[1] * free.dim()) for each in _quadrature())
        nodes = (means[name] + spreads[name] * places).requires_grad_()
        stand_in = Normal(centres[name], scales[name].where(free, 1)).log_prob(nodes.detach())
        terms = log_weights + _on_the_line(law, space.transforms[name], nodes) - stand_in
        own = terms.logsumexp(0)[free].sum()
        # This normal pulls on the entry as its prior does, on average. Without data it has the prior's variance.
        pulls, distances = (
            torch.autograd.grad(own, nodes, retain_graph=True)[0],
            nodes.detach() - centres[name],
        )
        variances = (terms.detach().softmax(0) * distances.square()).sum(0) / -(pulls * distances).sum(0)
        ratio = variances.sqrt() / scales[name]
        ratios[name], total = ratio.where(ratio.isfinite() & (ratio > 0), 1), total + own
    return float(total.detach()), ratios, _newton(total, setting)


def _on_the_line(law: Distribution, transform: Transform, values: Tensor) -> Tensor:
    """The log-density of a law that is moved to the real line."""
    constrained = transform(values)
    return law.log_prob(constrained) + transform.log_abs_det_jacobian(values, constrained)


def _newton(total: Tensor, inputs: Sites) -> Sites:
    """Steps uphill. The sums of the Hessian's rows stand for its diagonal, as linked values move alike."""
    if not inputs:
        return {}
    slopes = torch.autograd.grad(total, list(inputs.values()), create_graph=True)
    curvatures = torch.autograd.grad(
        [slope.sum() for slope in slopes], list(inputs.values()), materialize_grads=True
    )
    steps = (
        slope.detach() / (-curvature).clamp(min=0.5)
        for slope, curvature in zip(slopes, curvatures, strict=True)
    )
    return {
        name: step.nan_to_num(0).clamp(-LONGEST_STEP, LONGEST_STEP)
        for name, step in zip(inputs, steps, strict=True)
    }


@cache
def _quadrature() -> tuple[Tensor, Tensor]:
    """Gauss-Hermite nodes and log-weights, for a standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
    return torch.as_tensor(nodes, device="cpu"), torch.as_tensor(
        np.log(weights / weights.sum()), device="cpu"
    )
