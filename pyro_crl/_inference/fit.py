"""The steps in order, from checked environments to a fitted model and guide."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._isolation import own_stream
from .._model.families import terms_of
from .._model.mechanisms import Kind
from .._model.mixing import OFFSET_SCALES
from .._model.reduction import Reduction
from .._model.terms import Terms
from .assemble import assemble
from .estimate import Estimate, stacked
from .graphs.evidence import Evidence
from .graphs.posterior import weigh_graphs
from .initialise.clean import tame
from .initialise.dimension import Count, count_latents
from .initialise.matching import match
from .initialise.reduce import unexplained
from .initialise.start import Start, initialise
from .laplace.approximation import Approximation
from .laplace.noisy import amplitudes_of, approximate_noisy
from .laplace.restarts import approximate, target_posterior
from .layout import Layout
from .program import Program, pool
from .request import Notes, Request, Result
from .rows import Rows
from .svi import run_svi
from .training import Curve, Diverged, Stage, announced

RATES = (0.005, 0.0015, 0.0005)  # of learning, tried in turn if a fit diverges
FEW = 0.05  # an environment with a larger share of outliers keeps them for the checks, as a misfit
MISFIT = 0.2  # a scale of drift at which a fit is worth starting again
TERM_ROUNDS = 2  # of the search for the mode, while further terms turn out to be probable; a budget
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
        with own_stream(device):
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
    reduction = start.coding.reduction
    lost = unexplained(reduction, rows[rows.held_out]) if isinstance(reduction, Reduction) else []
    result = _from_start(start, rows, request.mechanisms)
    if not result.program.is_finite():
        raise Diverged("a fitted parameter was not finite")
    outliers = ~kept.masked_scatter(kept, ~result.outliers)
    notes = Notes(
        temperature=1.0,
        rows_left_out=int(outliers.sum()),
        unexplained=lost,
        settled=result.settled,
        runner_up=runner_up,
        gain=result.gain if request.mechanisms == "auto" else None,
        noise_was_given=request.noise != "auto",
        agreement=result.agreement,
    )
    few = torch.stack([part.float().mean() for part in rows.by_environment(result.outliers)]) <= FEW
    checked = rows[~(result.outliers & few[rows.environment])]
    return Fit(result.program, result.layout, notes, checked, outliers.cpu(), base.curves)


def _from_start(start: Start, rows: Rows, kind: Kind | Literal["auto"]) -> Result:
    """The Laplace approximation for each restart, and then the graphs."""
    coding, stage = start.coding, start.stages.svi
    possible = terms_of(kind, start.layout.n)
    if coding.noise is not None:
        # The mixing that is kept must suit the guide, so it is fitted to drawn codes. Those are no evidence of edges.
        estimate = start.estimate(possible)
        if coding.noise.flow is None:
            chosen = one_hot(estimate.layout.choice, len(estimate.layout.candidates)).double().log()
            estimate = run_svi(estimate, chosen, coding.codes, stage)
        state = _State.of(estimate, start)
        with announced("Laplace approximation", stage):
            restarts = approximate_noisy(
                state.estimate, coding.noise.estimates, coding.codes, start.effort.restarts
            )
    else:
        state = _refined(start, possible)
        restarts = state.approximations

    layout, targets = state.estimate.layout, state.targets.expand(len(restarts), -1, -1)
    with announced("weighing graphs", stage):
        evidence = [Evidence.of(each.likelihoods, layout.allowed, each.laplace.model.terms) for each in restarts]
        graphs = weigh_graphs(evidence, layout.graph_prior)
        return assemble(coding, layout, state.approximations[0], restarts, evidence, graphs, targets, rows, kind)


def _refined(start: Start, possible: Terms) -> "_State":
    """SVI and the Laplace approximation in turn, until the latter calls for no change."""

    def first_round(start: Start) -> _State:
        return _State.of(start.estimate(possible), start).trained(start, 1)

    state = first_round(start)
    if not state.estimate.layout.targets.any(0).all() and (covering := start.covering()):
        # Curved mechanisms can make the experiments on two latents look alike to a warm flow.
        state = max(state, first_round(covering), key=lambda each: each.log_likelihood)
    if state.misfits or state.offset_scale == max(OFFSET_SCALES):
        # Offsets bend a flow that was trained without them too far for SVI to straighten it.
        state = max(state, first_round(start.with_offsets()), key=lambda each: each.log_likelihood)
    for number in range(2, start.effort.rounds + 1):
        if state.settled:
            break
        state = state.trained(start, number)
    return state.with_restarts(start)


@dataclass(frozen=True)
class _State:
    """An estimate, the approximations of its first restarts, and their (·, E, T) log-probabilities of the targets."""

    estimate: Estimate
    approximations: list[Approximation]
    targets: Tensor
    retargeted: bool

    @classmethod
    def of(cls, estimate: Estimate, start: Start, svi_rounds: int = 0) -> "_State":
        """Of the best restart, with other targets if it calls for them. While more SVI may follow, less care will do."""
        codes, noise = start.coding.codes, start.coding.noise
        with announced("Laplace approximation", start.stages.svi):
            for retargets in range(RETARGETS + 1):
                layout = estimate.layout
                amplitudes = None if noise is None else amplitudes_of(estimate, noise.estimates, codes)
                found = approximate(estimate, 0, codes, amplitudes, TERM_ROUNDS if svi_rounds == start.effort.rounds else 1)
                targets = target_posterior(found, layout)
                if found.largest_drift > MISFIT and not svi_rounds and noise is None:
                    # Such a drift would excuse any targets, and SVI has yet to try to mend it.
                    targets = one_hot(layout.choice, len(layout.candidates)).to(targets).log()
                if torch.equal(targets.argmax(1), layout.choice) or retargets == RETARGETS:
                    break
                layout, offsets = layout.choosing(targets.argmax(1))[0], stacked(estimate.points, "offsets")
                anew = match(estimate.flow, codes, offsets, layout, estimate.possible)
                estimate = replace(anew, offset_scale=estimate.offset_scale)
        return cls(estimate, [found], targets[None], retargets > 0)

    def trained(self, start: Start, number: int) -> "_State":
        """After SVI with the terms and the offsets that are called for."""
        before = replace(self.estimate.with_terms(self.terms), offset_scale=self.offset_scale)
        stage = (start.stages.curved if len(before.terms) else start.stages.svi).named(f"SVI, round {number}")
        return self.of(run_svi(before, pool(self.targets), start.coding.codes, stage), start, number)

    def with_restarts(self, start: Start) -> "_State":
        with announced("Laplace approximation", start.stages.svi):
            others = range(1, start.effort.restarts)
            found = [approximate(self.estimate, r, start.coding.codes, None, TERM_ROUNDS) for r in others]
            targets = [target_posterior(each, self.estimate.layout)[None] for each in found]
        return replace(self, approximations=self.approximations + found, targets=torch.cat([self.targets, *targets]))

    @property
    def settled(self) -> bool:
        """Whether more SVI would have the same targets and offsets, and neither curves to unbend nor a misfit to mend."""
        same = not self.retargeted and self.offset_scale <= self.estimate.offset_scale
        return same and not self.misfits and not len(self.terms) and not len(self.estimate.terms)

    @property
    def log_likelihood(self) -> float:
        return self.approximations[0].laplace.value

    @property
    def terms(self) -> Terms:
        """Those that any restart finds probable."""
        allowed = self.estimate.allowed
        each = [allowed.same(own.laplace.model.terms[own.probable]).any(1) for own in self.approximations]
        return allowed[torch.stack(each).any(0)]

    @property
    def offset_scale(self) -> float:
        return self.approximations[0].best.offsets

    @property
    def misfits(self) -> bool:
        """Whether a restart leaves the largest drift that the prior expects."""
        return any(each.largest_drift > MISFIT for each in self.approximations)
