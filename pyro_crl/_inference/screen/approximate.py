"""The Laplace approximation on a screen's panel."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.flow import MarginalFlow, through
from ..._model.residual import FEATURES_A_LATENT, Residual, amplitude_scales, random_frequencies
from ..._model.terms import Terms
from ..experiments import Approximated, Experiments
from ..laplace.expansion import Laplace
from ..laplace.noisy import NORMAL_TAILS, ROUNDS, approximate_with_errors
from ..laplace.parameters import Parameters
from ..laplace.restarts import affine_laplace, spreads_of, with_cosines
from ..rows import Rows
from ..training import Stage, counted
from .perturbed import Intervention
from .screening import Screening

# Of the residual layer's prior, as a share of a latent's spread. It is for the surface's error alone. A wider layer
# would bend the codes' errors too, which the model leaves straight.
AMPLITUDE = 0.3
SYSTEMATIC_SHARE = 0.5  # of the errors' change along the surface, which the prior puts between environments
MOST_WEIGHTS = 800  # of that layer; a budget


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
    point = _first_point(screening, panel, root, curves)
    start = affine_laplace(rows, flow, point, terms, layout, torch.zeros_like(layout.movable))
    unevenness = SYSTEMATIC_SHARE * float(found.unevenness[places].std(0).mean())
    start = replace(start, prior=replace(start.prior, unevenness=unevenness))
    spreads, cosines, each = (
        spreads_of(start),
        min(FEATURES_A_LATENT * layout.n, MOST_WEIGHTS // layout.n),
        [],
    )
    with counted("Laplace approximation", restarts * (ROUNDS + 1), "round", stage) as bar:
        for _ in range(restarts):
            frequencies = random_frequencies(point.residual / spreads[:, None], cosines)
            bent = with_cosines(start, frequencies, amplitude_scales(AMPLITUDE * spreads, len(frequencies)))
            each += approximate_with_errors(bent, [1.0], layout, possible, lambda mode: mode, 1, bar)

    def experiments(mode: Laplace) -> Experiments:
        point, weights = mode.point, mode.model.weights(mode.point)

        def unmix(codes: Tensor) -> Tensor:
            return Residual(weights, mode.model.frequencies, through(flow, codes)[0].double()).latents

        linear = point.residual[:, : layout.n] @ point.noise @ root.inverse()
        return screening.experiments(lambda e: screening.measurements(e, unmix, linear), point.weights, stage)

    targets = screening.probs.clamp(min=1e-300).log().expand(len(each), -1, -1)
    return Approximated(screening.layout, targets, panel, rows, rows, each[0], each, experiments)


def _first_point(screening: Screening, panel: Tensor, root: Tensor, curves: Tensor) -> Parameters:
    """The codes are the latents' noise terms."""
    layout, n, fitted = screening.layout, screening.layout.n, screening.fitted
    back = fitted.unmixing.inverse()
    linear = back.diagonal()[:, None] * fitted.unmixing * fitted.ratios
    weights = (-back / back.diagonal()).fill_diagonal_(0)
    interventions, escapes = root.new_zeros(len(panel), n, 2), root.new_zeros(len(panel), 1)
    for place, e in enumerate(panel.tolist()):
        own = screening.measurements(e, lambda codes: codes.double() @ linear.T, linear)
        found = Intervention.of(own, weights, layout.targets[e])
        interventions[place, layout.targets[e]] = torch.stack(
            [-found.scales.log(), found.means / found.scales], 1
        )
        escapes[place] = found.escapes
    return Parameters(
        residual=pad(linear, (0, 1)),
        tails=root.new_full((n,), NORMAL_TAILS),
        outliers=root.new_zeros(1),
        noise=root,
        weights=weights,
        curves=curves,
        interventions=interventions,
        drift=root.new_zeros(len(panel), n, n + 1),
        offsets=root.new_zeros(len(panel), n),
        escapes=escapes,
    )
