"""The environments of a screen on which its graph is weighed, and the Laplace approximation on those.

Each environment's drift limits what it can say, so a few clear experiments on each latent hold most of the evidence.
Rows without an intervention are pooled. The cost of this step then does not grow with the screen.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._environments.records import Environments
from ..._model.flow import MarginalFlow, through
from ..._model.residual import Residual
from ..._model.terms import Terms
from ..experiments import Approximated, Experiments
from ..laplace.expansion import Laplace
from ..laplace.noisy import NORMAL, approximate_with_errors
from ..laplace.parameters import Parameters
from ..laplace.restarts import affine_laplace
from ..rows import Rows
from ..training import Stage
from .codes import LEAST_VARIANCE
from .perturbed import Intervention
from .screening import Screening
from .survey import SURE

EXPERIMENTS, LEAST_EXPERIMENTS = 32, 2  # a budget: in all, and for each latent
ROWS, USUAL_ROWS = 4000, 12_000  # likewise, of an experiment and of the pooled controls
CHECKED_VALUES, CHECKED_ROWS = 1 << 24, 2000  # likewise: in all, and of an environment
# The residual layer's amplitude, as a share of a latent's spread, is so many times the columns' curvature.
AMPLITUDE, LEAST_AMPLITUDE = 2.0, 0.1


def approximate_screen(screening: Screening, possible: Terms, restarts: int, stage: Stage) -> Approximated:
    panel, members = _panel(screening)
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
    amplitudes = root.new_full((layout.n,), min(1, max(LEAST_AMPLITUDE, AMPLITUDE * screening.curvature)))
    each = approximate_with_errors(
        start, layout, possible, lambda _: amplitudes, start.prior.movable, restarts, stage, has_flow=False
    )

    def experiments(mode: Laplace) -> Experiments:
        point, weights = mode.point, mode.model.weights(mode.point)

        def unmix(codes: Tensor) -> Tensor:
            return Residual(weights, mode.model.frequencies, through(flow, codes)[0].double()).latents

        linear = point.residual[:, : layout.n] @ point.noise @ root.inverse()
        return screening.experiments(lambda e: screening.measurements(e, unmix, linear), point.weights, stage)

    targets = screening.probs.clamp(min=1e-300).log().expand(len(each), -1, -1)
    return Approximated(screening.layout, targets, panel, rows, each[0], each, experiments)


def checked_rows(data: Environments, panel: Tensor | None) -> Rows:
    """A sample of the panel's environments and of the first others, with what is known of each row.

    Every other environment has one row. So few parameters fit each row that all count as held out.
    """
    first = [] if panel is None else panel.tolist()
    checked = list(dict.fromkeys([*first, *data.controls[:1], *range(len(data.names))]))[
        : max(len(first), EXPERIMENTS + 1)
    ]
    count, tables = min(CHECKED_ROWS, CHECKED_VALUES // len(data.columns.fitted) // len(checked)), []
    for e in range(len(data.names)):
        rows = torch.randperm(len(data.values[e]))[: count if e in checked else 1].sort().values
        tables.append(torch.as_tensor(np.hstack(data.measured(e)[rows.numpy()]), dtype=torch.float32))
    environment = torch.repeat_interleave(torch.tensor([len(x) for x in tables]))
    return Rows(torch.cat(tables), environment, environment >= 0)


def _panel(screening: Screening) -> tuple[Tensor, list[Tensor]]:
    """Its environments, and the places of the rows of each."""
    layout, probs, environment = screening.layout, screening.probs, screening.table.environment
    merit = layout.targets * (screening.clarity * (probs.amax(1) > SURE))[:, None]
    sizes, chosen = merit.topk(min(len(merit), max(LEAST_EXPERIMENTS, EXPERIMENTS // layout.n)), 0)
    panel = torch.cat(
        [chosen[sizes > 0], layout.anchors[layout.anchors >= 0], chosen.new_tensor([layout.observational])]
    )

    def rows(environments: Tensor) -> Tensor:
        places = environments[environment].nonzero()[:, 0]
        return places[torch.randperm(len(places), device=places.device)]

    everyone, idle = torch.arange(len(probs), device=probs.device), (probs[:, 0] > SURE) & ~screening.controls
    usual = torch.cat([rows(screening.controls), rows(idle)])[:USUAL_ROWS]
    members = [
        usual if e == layout.observational else rows(everyone == e)[:ROWS] for e in panel.unique().tolist()
    ]
    return panel.unique(), members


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
