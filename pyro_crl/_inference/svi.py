"""Step 2: SVI on the saturated Pyro model, with the targets enumerated.

The saturated model has a weight for every ordered pair of latents, cycles allowed, and some further terms. It holds
every DAG, so the mixing is not bent towards any one. Its ``graph`` site has that one graph once for each restart.
Noisy rows enter by one draw each of their codes, which gives the ELBO for a fixed guide over codes.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._model.curved import Curved, CurvedSCM
from .._model.drift import Drift
from .._model.escapes import Escapes, log_odds_of
from .._model.flow import Flow
from .._model.mechanisms import MechanismGuide, by_environment
from .._model.mixing import Mixing
from .._model.program import Guide, Model
from .estimate import Estimate, stacked
from .laplace.parameters import Parameters
from .program import likely_targets
from .rows import Rows
from .training import Stage, robust_loss, train
from .workers import groups, joined, spread

BATCH = 768  # a budget: rows over all environments
LEAST_BATCH = 48  # rows an environment
# A budget of rows that set the terms' units, and the share of those at each end.
SAMPLE_ROWS, WINSORISED = 8000, 0.01
FEEDBACK_COST = 4.0  # a cycle with a gain of 1 then costs more than the log 2 that wrapping twice could gain
FIXED = ("drift", "drift_scale", "drift_precision", "offset_scale", "residual", "latents")


class SaturatedGuide(MechanismGuide):
    """Point estimates of the weights, terms and interventions, as in :mod:`.laplace.saturated`."""

    def __init__(self, points: list[Parameters]) -> None:
        super().__init__()
        self.weights = nn.Parameter(stacked(points, "weights"))
        self.curves = nn.Parameter(stacked(points, "curves"), requires_grad=len(points[0].curves) > 0)
        self.interventions = nn.Parameter(stacked(points, "interventions"))

    def centre(self, copy: Tensor, environment: Tensor) -> dict[str, Tensor]:
        return self._shared(copy) | self._own(self.interventions[copy, environment])

    def base(self, copy: Tensor, graph: Tensor) -> None:
        for name, value in self._shared(copy).items():
            pyro.sample(name, dist.Delta(value, event_dim=1 if name == "precision" else 2))

    def intervened(self, copy: Tensor, targeted: Tensor) -> None:
        for name, value in self._own(by_environment(self.interventions, copy)).items():
            pyro.sample(name, dist.Delta(value, event_dim=1))

    def _shared(self, copy: Tensor) -> dict[str, Tensor]:
        weights = self.weights[copy]
        linear = {"precision": torch.ones_like(weights[..., 0]), "coefficients": pad(weights, (0, 1))}
        return linear | ({"curves": self.curves[copy]} if self.curves.numel() else {})

    def _own(self, interventions: Tensor) -> dict[str, Tensor]:
        slope = interventions[..., 0].exp()
        return {"intervened_precision": slope.square(), "intervened_mean": interventions[..., 1] / slope}


def run_svi(estimate: Estimate, targets: Tensor, codes: Rows, stage: Stage) -> Estimate:
    """Train every restart. ``targets`` holds the guide's (E, T) log-probabilities of the candidates."""
    flow = deepcopy(estimate.flow)
    tasks = [partial(_train, estimate.select(group), targets, codes) for group in groups(flow, flow.copies)]
    flows, parts, units, losses = zip(*spread(tasks, stage, targets.device), strict=True)
    flow.load_state_dict(joined(flows))
    points, terms = (
        [point for part in parts for point in part],
        replace(estimate.terms, units=torch.cat(units)),
    )
    return replace(estimate, flow=flow, points=points, terms=terms).select(torch.cat(losses).argsort())


class _NearlyAcyclic(CurvedSCM):
    """Curved cycles can wrap the rows around the noise terms more than once, which would count as a gain in density.

    So a row pays for the squared gain around each cycle of two or three edges. That is 0 for a DAG.
    """

    def log_det(self, slopes: Tensor) -> Tensor:
        gains = (slopes - slopes.diagonal(dim1=-2, dim2=-1).diag_embed()).square()
        around = ((gains / 2 + gains @ gains / 3) * gains.mT).sum((-2, -1))
        return super().log_det(slopes) - FEEDBACK_COST * around.log1p()


class _Saturated(Curved):
    scm = _NearlyAcyclic


class SaturatedProgram(nn.Module):
    """The model and its guide, with the drift held at 0."""

    def __init__(self, estimate: Estimate, targets: Tensor) -> None:
        super().__init__()
        points, layout, n = estimate.points, estimate.layout, estimate.layout.n
        heads = stacked(points, "residual")
        self.mixing = Mixing(estimate.flow, heads, heads.new_zeros(0, n + 1), layout.movable)
        self.mixing.set(estimate.offset_scale, stacked(points, "offsets"), stacked(points, "outliers"))
        self.drift = Drift(len(points), len(targets), n).to(heads)
        self.drift.set(0.0, heads.new_ones(n), stacked(points, "drift"), stacked(points, "tails"))
        self.drift.standard.requires_grad_(False)

        candidates, logits = likely_targets(targets[None])
        graphs = torch.as_tensor(~layout.graph_prior.forbidden).repeat(len(points), 1, 1)
        self.model = Model(
            n, graphs=graphs & False, targets=layout.candidates[candidates].cpu(), mixing=self.mixing
        )
        self.model.graphs, self.model._drift = graphs, self.drift  # past the check for cycles
        if points[0].escapes.numel():
            self.model._escapes = Escapes(stacked(points, "escapes"))
        self.curved = _Saturated(
            "flow", replace(estimate.terms, units=_by_restart(estimate.terms.units)), on=True
        )
        if len(estimate.terms):
            self.model._mechanisms = self.curved
        self.mechanisms = SaturatedGuide(points)
        self.guide = Guide(self.model, self.mechanisms)
        self.guide.target_logits = logits[0]

    def sites(self) -> list[Callable[..., object]]:
        """The model and the guide. Pyro is slow to sum over a site that has one value, and to score fixed ones."""
        first = torch.zeros_like(self.model.targets[:, :1, 0], dtype=torch.long)
        sole = {"precision": torch.ones_like(self.drift.factors)}
        sole |= {"target": first} if self.model.targets.shape[1] == 1 else {}
        sole |= {"graph": first[0, 0]} if len(self.model.graphs) == 1 else {}
        return [
            pyro.poutine.block(pyro.condition(part, sole), hide=[*sole, *FIXED])
            for part in (self.model, self.guide)
        ]

    def log_density(self, codes: Tensor, environment: int) -> Tensor:
        """(restarts, rows), under the environment's most probable targets."""
        index = torch.arange(len(self.model.graphs), device=codes.device)[:, None, None]
        centre = self.mechanisms.centre(index, index.new_full((1, 1), environment))
        drift, escapes = (
            (self.drift.maps[:, environment, None, None], self.drift.tails[:, None]),
            self.model._escapes,
        )
        log_odds = None if escapes is None else log_odds_of(escapes.standard[:, environment, None])
        targeted = self.model.targets[environment, None, :1]
        latents = self.model._latents(centre, self.model.graphs[index], targeted, drift, log_odds)
        return self.mixing.log_density(latents, index, codes, environment)

    def standardise(self, codes: Tensor) -> None:
        """Keep the terms' units up with the latents of (E, rows, n) codes, whose scale moves as they are fitted."""
        index, environment = (torch.arange(len(x), device=codes.device) for x in (self.model.graphs, codes))
        z = self.mixing.unmix(codes, index[:, None, None], environment[:, None])[0].flatten(1, 2)
        z = z.clamp(*z.quantile(z.new_tensor([WINSORISED, 1 - WINSORISED]), 1, keepdim=True))
        units = _by_restart(torch.stack([z.mean(1), 1 / z.std(1)], 1))
        self.curved.units = units.where(units.isfinite(), self.curved.units)

    def points(self) -> list[Parameters]:
        mixing, drift, mechanisms = self.mixing, self.drift, self.mechanisms
        shared = (
            mixing.weights,
            drift.tails[:, 0],
            mixing.outliers[:, 0],
            mixing.weights[..., :0],
            mechanisms.weights,
            mechanisms.curves,
        )
        escapes = mixing.shifts[..., :0] if self.model._escapes is None else self.model._escapes.standard
        own = mechanisms.interventions, drift.maps, mixing.shifts, escapes
        return [
            Parameters(*each) for each in zip(*(x.detach().double() for x in (*shared, *own)), strict=True)
        ]


def _by_restart(units: Tensor) -> Tensor:
    """(restarts, 2, n) values, placed as the ``graph`` site is. A lone restart is not enumerated."""
    return units[:, None, None] if len(units) > 1 else units[0]


def _train(
    estimate: Estimate, targets: Tensor, codes: Rows, stage: Stage
) -> tuple[Flow, list[Parameters], Tensor, Tensor]:
    training, held_out = codes[~codes.held_out], codes[codes.held_out]
    program = SaturatedProgram(estimate, targets).to(codes.values)
    sites, elbo = program.sites(), pyro.infer.TraceEnum_ELBO(max_plate_nesting=2)
    total, batch = training.sizes.sum(), codes.batch_size(BATCH, LEAST_BATCH)
    sample = training.sample(SAMPLE_ROWS) if len(estimate.terms) else None

    def loss() -> Tensor:
        return (
            len(estimate.points)
            * elbo.differentiable_loss(*sites, training.batch(batch), training.sizes)
            / total
        )

    def held_out_loss() -> Tensor:
        if sample is not None:
            program.standardise(sample)
        parts = enumerate(held_out.by_environment(held_out.values.T))
        densities = torch.cat([program.log_density(x.T, e) for e, x in parts], -1)
        return robust_loss(densities, held_out, training.sizes / total)

    losses = train(program, loss, held_out_loss, stage)
    return (
        estimate.flow,
        program.points(),
        program.curved.units.view_as(estimate.terms.units).double(),
        losses,
    )
