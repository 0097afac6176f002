"""The steps in order, from checked environments to a fitted model and guide."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._model.drift import DRIFT_SCALES
from .._model.reduction import Reduction
from .assemble import assemble
from .estimate import Estimate, stacked
from .graphs.posterior import clear_edges, weigh_graphs
from .initialise.clean import dequantised, tame
from .initialise.dimension import Count, count_latents
from .initialise.matching import match, moments_of
from .initialise.reduce import unexplained
from .initialise.start import Start, initialise
from .laplace.approximation import Approximation, Prior
from .laplace.restarts import approximate, target_posterior
from .layout import Layout
from .neural.route import fit_neural
from .program import Program, pool
from .proposals import Draws
from .request import Notes, Request, Result
from .rows import Rows
from .svi import run_svi
from .training import Curve, Diverged, Stage, announced

RATES = (0.005, 0.0015, 0.0005)  # of learning, tried in turn if a fit diverges
FEW = 0.05  # an environment with a larger share of outliers keeps them for the checks, as a misfit
RETARGETS = 2  # times that an approximation is repeated because it calls for other targets


@dataclass(frozen=True)
class Fit:
    program: Program
    layout: Layout
    notes: Notes
    rows: Rows  # as given, less the outliers
    outliers: Tensor  # a mask of all given rows
    curves: list[Curve]


def fit(request: Request, device: torch.device, progress: bool) -> Fit:
    """Run all steps, drawing on torch's global generator."""
    knowledge = request.knowledge
    rows = Rows.split([torch.as_tensor(x, device=device) for x in request.data.values])
    kept = tame(rows, knowledge.n_latents or min(request.room, knowledge.experiments))
    rows = rows[kept]
    if knowledge.n_latents:
        count = Count(knowledge.n_latents, knowledge.n_latents)
    else:
        least = max(1, len(knowledge.names))
        count = count_latents(rows, knowledge.experiments, least, request.room, request.noise is True)
    for rate in RATES:
        try:
            return _attempt(
                request, rows, kept, count, Stage("", rate, 0, 0, progress, n_jobs=request.n_jobs)
            )
        except (Diverged, torch.linalg.LinAlgError) as error:
            cause = error
    raise RuntimeError(
        f"The fit diverged {len(RATES)} times, at ever smaller learning rates ({cause}). Look for columns that "
        "take only a few values or span many orders of magnitude, and leave them out or take their logarithm."
    ) from cause


def _attempt(request: Request, rows: Rows, kept: Tensor, count: Count, base: Stage) -> Fit:
    start, runner_up = initialise(request, rows, count, base)
    result, gain = fit_neural(request.mechanisms, start, rows, base)
    result = result or fit_linear(start, rows)
    if not result.program.is_finite():
        raise Diverged("a fitted parameter was not finite")
    reduction, outliers = start.coding.reduction, ~kept.masked_scatter(kept, ~result.outliers)
    notes = Notes(
        temperature=result.temperature,
        rows_left_out=int(outliers.sum()),
        unexplained=unexplained(reduction, rows[rows.held_out]) if isinstance(reduction, Reduction) else [],
        settled=result.settled,
        runner_up=runner_up,
        gain=gain,
        noise_was_given=request.noise != "auto",
        agreement=result.agreement,
    )
    few = torch.stack([part.float().mean() for part in rows.by_environment(result.outliers)]) <= FEW
    checked = rows[~(result.outliers & few[rows.environment])]
    return Fit(result.program, result.layout, notes, checked, outliers.cpu(), base.curves)


def fit_linear(start: Start, rows: Rows) -> Result:
    """SVI and the Laplace approximation in turn, until the latter calls for no change; then graphs."""
    state = _State.of(start.estimate(), start, rows, 1)
    if start.flow is not None and (state.scales.offsets or state.misfits):
        # Offsets bend a flow that was trained without them too far for SVI to straighten it.
        other = _State.of(start.with_offsets().estimate(), start, rows, 1)
        state = max(state, other, key=lambda each: each.approximations[0].evidence.logsumexp(0).item())

    for number in range(start.effort.rounds):
        # Noisy instruments get offsets only if a misfit outlasts their SVI.
        before = state.estimate if start.flow is None and not number else state.for_svi()
        trained = run_svi(before, pool(state.targets), rows, start.coding.codes, start.stages)
        state = _State.of(trained, start, rows, start.effort.restarts)
        if state.estimate is trained and state.scales.offsets <= before.offset_scale and not state.misfits:
            break

    layout = state.estimate.layout
    with announced("weighing graphs", start.stages.linear):
        graphs = weigh_graphs([each.likelihoods for each in state.approximations], layout.graph_prior)
        return assemble(state.estimate, state.approximations, graphs, state.targets, rows)


@dataclass(frozen=True)
class _State:
    """An estimate, its restarts' approximations, and their (restarts, E, T) log-probabilities of the targets."""

    estimate: Estimate
    approximations: list[Approximation]
    targets: Tensor

    @classmethod
    def of(cls, estimate: Estimate, start: Start, rows: Rows, restarts: int) -> "_State":
        """Noisy rows have one estimate, and their restarts differ in the residual layer's random features."""
        with announced("Laplace approximation", start.stages.linear):
            draws = Draws.of(estimate.reduction, rows if estimate.flow is None else dequantised(rows))
            for retargets_left in range(RETARGETS, -1, -1):
                layout = estimate.layout
                found = [approximate(estimate, r % len(estimate.points), draws) for r in range(restarts)]
                graphs = (clear_edges(each.likelihoods, layout.graph_prior, 0) for each in found)
                targets = torch.stack(
                    [target_posterior(*each, layout) for each in zip(found, graphs, strict=True)]
                )
                choice = pool(targets).argmax(1)
                if torch.equal(choice, layout.choice) or not retargets_left:
                    break
                layout, offsets = layout.choosing(choice)[0], stacked(estimate.points, "offsets")
                codes = replace(rows, values=draws.codes[0])
                points = match(moments_of(estimate.flow, offsets, codes), offsets, layout)
                estimate = replace(estimate, points=points, layout=layout)
        return cls(estimate, found, targets)

    @property
    def scales(self) -> Prior:
        return self.approximations[0].best

    @property
    def misfits(self) -> bool:
        """Whether a restart's flow leaves the largest drift that the prior has."""
        drift = max(each.best.drift for each in self.approximations)
        return self.estimate.flow is not None and drift == max(DRIFT_SCALES)

    def for_svi(self) -> Estimate:
        return replace(self.estimate, offset_scale=self.scales.offsets)
