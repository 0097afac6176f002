"""Step 2: SVI on the saturated Pyro model, with the targets enumerated.

The saturated model has a weight for every ordered pair of latents, cycles allowed. It holds every DAG, so the mixing is
not bent towards any one of them. Its ``graph`` site has that one graph once for each restart.
"""

from dataclasses import replace
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._model.drift import Drift, Drifted
from .._model.mechanisms import MechanismGuide, by_environment
from .._model.mixing import Mixing
from .._model.program import Guide, Model
from .assemble import likely_targets
from .estimate import Estimate
from .laplace.approximation import Prior
from .laplace.saturated import Parameters
from .rows import Rows
from .training import Stage, robust_loss, train
from .workers import groups, joined, spread

BATCH = 768  # rows over all environments
LEAST = 48  # rows an environment
FIXED = ("drift_scale", "drift_precision", "offset_scale", "residual", "latents")


class SaturatedGuide(MechanismGuide):
    """Point estimates of the weights and interventions, as in :mod:`.laplace.saturated`."""

    def __init__(self, points: list[Parameters]) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.stack([point.weights for point in points]))
        self.interventions = nn.Parameter(torch.stack([point.interventions for point in points]))

    def centre(self, copy: Tensor, environment: Tensor) -> dict[str, Tensor]:
        return self._shared(copy) | self._own(self.interventions[copy, environment])

    def base(self, copy: Tensor, graph: Tensor) -> None:
        for (name, value), event_dim in zip(self._shared(copy).items(), (1, 2), strict=True):
            pyro.sample(name, dist.Delta(value, event_dim=event_dim))

    def intervened(self, copy: Tensor, targeted: Tensor) -> None:
        for name, value in self._own(by_environment(self.interventions, copy)).items():
            pyro.sample(name, dist.Delta(value, event_dim=1))

    def _shared(self, copy: Tensor) -> dict[str, Tensor]:
        weights = self.weights[copy]
        return {"precision": torch.ones_like(weights[..., 0]), "coefficients": pad(weights, (0, 1))}

    def _own(self, interventions: Tensor) -> dict[str, Tensor]:
        slope = interventions[..., 0].exp()
        return {"intervened_precision": slope.square(), "intervened_mean": interventions[..., 1] / slope}


def run_svi(estimate: Estimate, prior: Prior, targets: Tensor, rows: Rows, stage: Stage) -> Estimate:
    """Train every restart, at the prior's scales. ``targets`` holds the guide's (E, T) log-probabilities."""
    assert estimate.flow is not None
    flow, tasks = estimate.flow.select(torch.arange(estimate.flow.copies, device=targets.device)), []
    for group in groups(flow, flow.copies):
        part = Estimate(flow.select(group), [estimate.points[r] for r in group], estimate.layout)
        tasks.append(partial(_train, part, prior, targets, rows))
    parts, losses = zip(*spread(tasks, stage, targets.device), strict=True)
    flow.load_state_dict(joined([part.flow for part in parts]))
    points, order = [point for part in parts for point in part.points], torch.cat(losses).argsort()
    return Estimate(flow.select(order), [points[r] for r in order], estimate.layout)


def _program(estimate: Estimate, prior: Prior, targets: Tensor) -> tuple[Model, Guide, Mixing, Drift, SaturatedGuide]:
    points, layout = estimate.points, estimate.layout
    heads, n = torch.stack([point.residual for point in points]), layout.n
    mixing = Mixing(estimate.flow, heads, heads.new_zeros(0, n + 1), estimate.movable)
    mixing.set_offsets(prior.offsets, torch.stack([point.offsets for point in points]))
    mixing.outliers.data = torch.stack([point.outliers for point in points])[:, None]
    drift = Drift(len(points), len(targets), n).to(heads)
    drift.set(0.0, prior.factors, torch.stack([point.drift for point in points]), torch.stack([point.tails for point in points]))

    candidates, logits = likely_targets(targets[None])
    graphs = prior.edges.T.repeat(len(points), 1, 1)
    model = Model(n, graphs=torch.zeros_like(graphs).cpu(), targets=layout.candidates[candidates].cpu(), mixing=mixing)
    model.graphs, model._drift = graphs, drift
    mechanisms = SaturatedGuide(points)
    guide = Guide(model, mechanisms)
    guide.target_logits = logits[0]
    return model, guide, mixing, drift, mechanisms


def _train(estimate: Estimate, prior: Prior, targets: Tensor, rows: Rows, stage: Stage) -> tuple[Estimate, Tensor]:
    training, held_out = rows[~rows.held_out], rows[rows.held_out]
    model, guide, mixing, drift, mechanisms = _program(estimate, prior, targets)
    pair, copies = nn.ModuleList([model, guide]).to(rows.values), len(estimate.points)
    # Pyro is slow to sum over a site even if it has one value, and to score those that are held fixed.
    sole = {"precision": rows.values.new_ones(estimate.layout.n)}
    if model.targets.shape[1] == 1:
        sole["target"] = torch.zeros_like(model.targets[..., 0], dtype=torch.long)
    sites = [pyro.poutine.block(pyro.condition(part, sole), hide=[*sole, *FIXED]) for part in (model, guide)]
    elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=2)
    total, batch = training.sizes.sum(), rows.batch_size(BATCH, LEAST)
    index = torch.arange(copies, device=total.device)[:, None, None]

    def loss() -> Tensor:
        return copies * elbo.differentiable_loss(*sites, training.batch(batch), training.sizes) / total

    def held_out_loss() -> Tensor:
        densities = []
        for e, x in enumerate(held_out.by_environment(held_out.values.T)):
            centre = mechanisms.centre(index, index.new_full((1, 1), e))
            scm = model._mechanisms.latents(centre, model.graphs[index], model.targets[e, None, :1])
            densities.append(mixing.log_density(Drifted(scm, drift.maps[:, e, None, None], drift.tails[:, None]), index, x.T, e))
        return robust_loss(torch.cat(densities, -1), held_out, training.sizes / total)

    losses = train(pair, loss, held_out_loss, stage)
    fitted = mixing.weights, drift.tails[:, 0], mixing.outliers[:, 0], mechanisms.weights, mechanisms.interventions, drift.maps, mixing.shifts, mixing.shifts[..., :0]
    points = [Parameters(*(values[r].detach().double() for values in fitted)) for r in range(copies)]
    return replace(estimate, points=points), losses


def run_noisy(estimate, model_, prior, targets, given, stage):
    from copy import deepcopy
    from .._model.noisy import Noisy, Smoothness
    from .noise.elbo import Problem
    v = deepcopy(model_); rows = replace(given, values=v.standardise(given.values).float())
    v.mean, v.scale = torch.zeros_like(v.mean), torch.ones_like(v.scale)
    v.float().requires_grad_()
    problem = Problem.of(v, rows)
    training, held_out = rows[~rows.held_out], rows[rows.held_out]
    model, guide, mixing, drift, mechanisms = _program(estimate, prior, targets)
    with torch.no_grad():
        codes = v.guide(training.sample(512).flatten(0, 1)).sample()
    model._observation = Noisy(v, mixing, Smoothness(codes, problem.rates))
    pair = nn.ModuleList([model, guide]).to(rows.values)
    sole = {"precision": rows.values.new_ones(estimate.layout.n), "graph": torch.tensor(0)}
    if model.targets.shape[1] == 1:
        sole["target"] = torch.zeros_like(model.targets[..., 0], dtype=torch.long)
    sites = [pyro.poutine.block(pyro.condition(part, sole), hide=[*sole, *FIXED]) for part in (model, guide)]
    elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=2)
    total = training.sizes.sum()
    E = torch.arange(len(targets))[:, None]
    def loss():
        x = training.batch(problem.batch_size)
        extra = v.guide(x).log_prob(v.guide(x, E).sample()).mean(1) @ (training.sizes / total)
        return elbo.differentiable_loss(*sites, x.repeat(1, 2, 1), training.sizes) / total - extra
    check = held_out.batch(4 * problem.batch_size).repeat(1, 2, 1)
    def held():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return elbo.loss(*sites, check, training.sizes) / total
    train(pair, loss, held, stage)
    print([round(x, 2) for x in stage.curves[-1].losses[::3]])
    fitted = mixing.weights, drift.tails[:, 0], mixing.outliers[:, 0], mechanisms.weights, mechanisms.interventions, drift.maps, mixing.shifts, mixing.shifts[..., :0]
    v.double().requires_grad_(False); v.mean, v.scale = model_.mean, model_.scale
    return replace(estimate, points=[Parameters(*(values[0].detach().double() for values in fitted))]), v
