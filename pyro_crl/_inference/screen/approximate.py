"""The Laplace approximation on a screen's panel."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._model.escapes import log_odds_of
from ..._model.flow import MarginalFlow, through
from ..._model.residual import FEATURES_A_LATENT
from ..._model.sites import Sites
from ..._model.terms import Terms
from ..experiments import Approximated, Experiments
from ..laplace.at_mode import spreads_of, with_cosines
from ..laplace.expansion import Laplace
from ..laplace.noisy import ROUNDS, approximate_with_errors, with_errors
from ..mode import Mode, intervened
from ..rows import Rows
from ..space import weights_of
from ..traces import single
from ..training import Stage, counted
from .perturbed import Intervention
from .screening import Screening

# Of the residual layer's prior, as a share of a latent's spread. It is for the surface's error alone. A wider layer
# would bend the codes' errors too, which the model leaves straight.
AMPLITUDE = 0.3
SYSTEMATIC_SHARE = 0.5  # of the errors' change along the surface, which the prior puts between environments
MOST_WEIGHTS = 800  # of that layer; a budget


def approximate_screen(screening: Screening, possible: Terms, chains: int, stage: Stage) -> Approximated:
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
    mode = Mode(flow, _first_values(screening, panel, root) | {"curves": curves}, terms, layout)
    start = with_errors(mode, rows, root, SYSTEMATIC_SHARE * float(found.unevenness[places].std(0).mean()))
    cosines, each = min(FEATURES_A_LATENT * layout.n, MOST_WEIGHTS // layout.n), []
    with counted("Laplace approximation", chains * (ROUNDS + 1), "round", stage) as bar:
        for _ in range(chains):
            bent = with_cosines(start, AMPLITUDE * spreads_of(start), cosines)
            each += approximate_with_errors(bent, [1.0], possible, lambda peak: peak, 1, bar)

    def experiments(peak: Laplace, _: Tensor) -> Experiments:
        values, mixing = peak.values, peak.saturated.mixing.given(single(peak.values))

        def unmix(codes: Tensor) -> Tensor:
            return mixing.layer(through(flow, codes)[0]).latents.double()

        linear = values["unmixing"][:, :-1] @ values["code_error"] @ root.inverse()
        weights, slopes = weights_of(values), values["unmixing"][:, :-1]
        return screening.with_noise_terms(slopes - weights @ slopes).experiments(
            lambda e: screening.measurements(e, unmix, linear), weights, stage
        )

    targets, weights = screening.probs.clamp(min=1e-300).log(), root.new_full((chains,), 1 / chains)
    return Approximated(
        screening.layout, panel, rows, rows, each[0], each, weights, lambda *_: targets, experiments
    )


def _first_values(screening: Screening, panel: Tensor, root: Tensor) -> Sites:
    """The codes are the latents' noise terms."""
    layout, n, fitted = screening.layout, screening.layout.n, screening.fitted
    back = fitted.unmixing.inverse()
    linear = back.diagonal()[:, None] * fitted.unmixing * fitted.ratios
    weights = (-back / back.diagonal()).fill_diagonal_(0)
    (means, scales), escapes = root.new_ones(2, len(panel), n), root.new_zeros(len(panel), 1)
    for place, e in enumerate(panel.tolist()):
        own, targeted = (
            screening.measurements(e, lambda codes: codes.double() @ linear.T, linear),
            layout.targets[e],
        )
        found = Intervention.of(own, weights, targeted)
        means[place, targeted], scales[place, targeted], escapes[place] = (
            found.means,
            found.scales,
            found.escapes,
        )
    values = {
        "unmixing": pad(linear, (0, 1)),
        "coefficients": pad(weights, (0, 1)),
        "escapes": log_odds_of(escapes),
    }
    return values | intervened(means, scales**-2)
