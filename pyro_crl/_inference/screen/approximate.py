"""The Laplace approximation on a screen's panel."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.flow import MarginalFlow, through
from ..._model.residual import Residual
from ..._model.surface import Surface
from ..._model.terms import Terms
from ..experiments import Approximated, Experiments
from ..laplace.expansion import Laplace
from ..laplace.noisy import NORMAL, approximate_with_errors
from ..laplace.parameters import Parameters
from ..laplace.restarts import affine_laplace
from ..rows import Rows
from ..training import Stage
from .loadings import LEAST_VARIANCE
from .perturbed import Intervention
from .screening import Screening

# The residual layer's amplitude, as a share of a latent's spread, is so many times the surface's curvature.
AMPLITUDE, LEAST_AMPLITUDE = 2.0, 0.1


def approximate_screen(screening: Screening, possible: Terms, restarts: int, stage: Stage) -> Approximated:
    panel, members = screening.panel.environments, screening.panel.members
    layout, found, places = screening.layout.of_some(panel), screening.codes, torch.cat(members)
    environment = torch.repeat_interleave(panel.new_tensor([len(each) for each in members]))
    error = found.errors[places].mean(0)
    root = torch.linalg.cholesky(error.double())
    rows = Rows(
        found.estimates[places],
        environment,
        torch.zeros_like(environment, dtype=torch.bool),
        found.errors[places] - error,
    )

    flow, possible = MarginalFlow(1, layout.n).to(rows.values).requires_grad_(False), possible.to(root)
    terms, curves = possible.within(layout.allowed).start()
    point = _first_point(screening, panel, rows, root, curves)
    start = affine_laplace(rows, flow, point, terms, layout, torch.zeros_like(layout.movable))
    amplitudes = root.new_full(
        (layout.n,),
        min(1, max(LEAST_AMPLITUDE, AMPLITUDE * _curvature(screening.surface, found.expected[places]))),
    )
    each = approximate_with_errors(
        start, layout, possible, lambda _: amplitudes, start.prior.movable, restarts, stage
    )

    def experiments(mode: Laplace) -> Experiments:
        point, weights = mode.point, mode.model.weights(mode.point)

        def unmix(codes: Tensor) -> Tensor:
            return Residual(weights, mode.model.frequencies, through(flow, codes)[0].double()).latents

        linear = point.residual[:, : layout.n] @ point.noise @ root.inverse()
        return screening.experiments(lambda e: screening.measurements(e, unmix, linear), point.weights, stage)

    targets = screening.probs.clamp(min=1e-300).log().expand(len(each), -1, -1)
    return Approximated(screening.layout, targets, panel, rows, each[0], each, experiments)


def _curvature(surface: Surface, codes: Tensor) -> float:
    """How far the surface departs from a plane at these codes, as a share of how far it extends."""
    factors, codes = surface(codes.double()), pad(codes.double(), (0, 1), value=1.0)
    plane = codes @ torch.linalg.solve(codes.T @ codes, codes.T @ factors)
    return float((factors - plane).var(0).sum() / plane.var(0).sum()) ** 0.5


def _first_point(screening: Screening, panel: Tensor, rows: Rows, root: Tensor, curves: Tensor) -> Parameters:
    """The codes are the latents' noise terms, as each experiment shifts one of them."""
    layout, usual = screening.layout, rows[screening.controls[panel[rows.environment]]]
    assert usual.errors is not None
    error = (root @ root.T + usual.errors.mean(0)).diagonal()
    scale = (usual.values.var(0) - error).maximum(LEAST_VARIANCE * error).rsqrt()
    head, n = torch.cat([scale.diag(), -(scale * usual.values.mean(0))[:, None]], 1), layout.n
    weights = root.new_zeros(n, n)
    interventions, escapes = root.new_zeros(len(panel), n, 2), root.new_zeros(len(panel), 1)
    for place, e in enumerate(panel.tolist()):
        own = screening.measurements(
            e, lambda codes: pad(codes.double(), (0, 1), value=1.0) @ head.T, scale.diag()
        )
        found = Intervention.of(own, weights, layout.targets[e])
        interventions[place, layout.targets[e]] = torch.stack(
            [-found.scales.log(), found.means / found.scales], 1
        )
        escapes[place] = found.escapes
    return Parameters(
        residual=head,
        tails=root.new_full((n,), NORMAL),
        outliers=root.new_zeros(1),
        noise=root,
        weights=weights,
        curves=curves,
        interventions=interventions,
        drift=root.new_zeros(len(panel), n, n + 1),
        offsets=root.new_zeros(len(panel), n),
        escapes=escapes,
    )
