"""SVI on the saturated Pyro model, with the targets enumerated and a point estimate of every other site.

The saturated model has a weight for every ordered pair of latents, cycles allowed, and some further terms. It holds
every DAG, so the mixing is not bent towards any one. Several modes are fitted at once, in a plate ``modes``.
Noisy rows enter by one draw each of their codes, which gives the ELBO for a fixed guide over codes.
"""

from dataclasses import replace
from functools import partial

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._model.curved import CurvedSCM
from .._model.flow import Flow
from .._model.mixing import Mixing
from .._model.saturated import Relative
from .._model.scale_mixtures import ScaleMixture
from .._model.sites import PriorHook, Sites
from .._model.terms import Terms
from .laplace.prior import Prior
from .laplace.saturated import VALUES_AT_ONCE, Saturated
from .mode import Mode
from .program import likely_targets
from .rows import Rows
from .traces import log_density, prior_sites, row_sites, single
from .training import Stage, floored, robust_loss, train
from .workers import groups, spread

BATCH = 768  # a budget: rows over all environments
LEAST_BATCH = 48  # rows an environment
# A budget of rows that set the terms' units, and the share of those at each end.
SAMPLE_ROWS, WINSORISED = 8000, 0.01
FEEDBACK_COST = 4.0  # a cycle with a gain of 1 then costs more than the log 2 that wrapping twice could gain


def run_svi(
    modes: list[Mode], targets: Tensor, possible: Terms, codes: Rows, stage: Stage
) -> list[tuple[Mode, Tensor]]:
    """Train modes that have the same layout, and give each with the log-densities of the held-out rows.

    ``targets`` holds the guide's (modes, E, T) log-probabilities of the candidates. The modes share their terms.
    """
    allowed = possible.within(modes[0].layout.allowed)
    terms = allowed[torch.cat([allowed.same(mode.terms) for mode in modes], 1).any(1)]
    modes, parts = [mode.with_terms(terms) for mode in modes], groups(modes[0].flow, len(modes))
    tasks = [partial(_train, [modes[k] for k in part.tolist()], targets[part], codes) for part in parts]
    return [each for part in spread(tasks, stage, targets.device) for each in part]


class _NearlyAcyclic(CurvedSCM):
    """Curved cycles can wrap the rows around the noise terms more than once, which would count as a gain in density.

    So a row pays for the squared gain around each cycle of two or three edges. That is 0 for a DAG.
    """

    def log_det(self, slopes: Tensor) -> Tensor:
        gains = (slopes - slopes.diagonal(dim1=-2, dim2=-1).diag_embed()).square()
        around = ((gains / 2 + gains @ gains / 3) * gains.mT).sum((-2, -1))
        return torch.linalg.slogdet(slopes)[1] - FEEDBACK_COST * around.log1p()


class _Saturated(Relative):
    scm = _NearlyAcyclic


class Batch(nn.Module):
    """The model of some modes, and their estimates of its free sites. The drift stays at 0, as it would hide misfits.

    A site's parameter is its step from the start, on the real line, in units of its prior scale if that is under 1.
    """

    def __init__(self, modes: list[Mode], targets: Tensor, codes: Rows) -> None:
        super().__init__()
        layout, each = modes[0].layout, [Saturated.of(mode, codes, mode.layout.movable) for mode in modes]
        self.modes, self.space = modes, each[0].space
        values = [own.completed(mode.values) for own, mode in zip(each, modes, strict=True)]
        priors = [self.space.parts(*Prior.of(*pair, {}).scales) for pair in zip(each, values, strict=True)]
        self.values, scales = self._stacked(values), self._stacked(priors)
        # An environment's other candidates need their laws too, which the chosen targets leave idle.
        scales |= {
            name: torch.ones_like(scale) for name, scale in scales.items() if name.startswith("intervened")
        }
        free = [name for name, scale in scales.items() if name != "drift" and scale.any()]
        self.scales = {name: scales[name].clamp(max=1) for name in free}
        self.starts = {name: self.space.transforms[name].inv(self.values[name]) for name in free}
        self.steps = nn.ParameterList(_as_matrices(0 * start) for start in self.starts.values())

        candidates, logits = likely_targets(targets, layout.choice)
        self.logits, first = logits[:, :, None].float(), self.values["unmixing"]
        layer = first, each[0].frequencies, each[0].scales, layout.movable
        self.mixing = Mixing(Flow.joined([mode.flow for mode in modes]).requires_grad_(), *layer)
        units = torch.stack([mode.terms.units for mode in modes])[:, None, None]
        self.mechanisms = _Saturated("flow", replace(modes[0].terms, units=units))
        self.model = layout.model._with_departures(
            layout.allowed[None], layout.candidates[candidates], self.mechanisms, self.mixing, each[0].escapes
        )
        self.model.prior = partial(_turned_on, self.model.prior)  # type: ignore[method-assign]
        self.to(first.device, torch.float32)

    def _stacked(self, values: list[Sites]) -> Sites:
        """With the modes at dim −3."""
        stacks = single({name: torch.stack([each[name] for each in values]) for name in values[0]})
        return {name: x if name in self.space.plated else x[:, None, None] for name, x in stacks.items()}

    def estimates(self) -> Sites:
        each = zip(self.starts.items(), self.scales.values(), self.steps, strict=True)
        free = {
            name: self.space.transforms[name](start + scale * step.view_as(start))
            for (name, start), scale, step in each
        }
        return self.values | free | {"graph": self.values["graph"][0, 0, 0]}

    def elbo(self, x: Tensor, sizes: Tensor) -> Tensor:
        """Its negative. Pyro is slow to sum over a site that has one value, and to score fixed ones."""
        values, several = self.estimates(), self.logits.shape[-1] > 1
        values = {name: value for name, value in values.items() if name != "target" or not several}
        hidden = [*(values.keys() - self.starts.keys()), "any_escapes"]
        modes = self._plate()

        def guide(*_: Tensor) -> None:
            if several:
                with modes, self.model._environments():
                    pyro.sample(
                        "target",
                        pyro.distributions.Categorical(logits=self.logits),
                        infer={"enumerate": "parallel"},
                    )

        model = pyro.poutine.block(modes(pyro.condition(self.model, values)), hide=hidden)
        elbo = pyro.infer.TraceEnum_ELBO if several else pyro.infer.Trace_ELBO
        return elbo(max_plate_nesting=3).differentiable_loss(model, guide, x, sizes)

    def log_prior(self) -> Tensor:
        """(modes,), of the flow and the free sites."""
        with self._plate():
            sites = prior_sites(self.model, self.estimates())
        each = [log_density({name: sites[name]}).sum((1, 2)) for name in [*self.starts, "flow"]]
        return torch.stack(each).sum(0)

    def _plate(self) -> pyro.plate:
        return pyro.plate("modes", len(self.modes), dim=-3, device=str(self.logits.device))

    def log_densities(self, rows: Rows) -> Tensor:
        """(modes, N), under the chosen targets."""
        values, parts = self.estimates(), []
        for blocks in rows.blocks().split(VALUES_AT_ONCE // (64 * self.mixing.n_columns)):
            own = {name: values[name][:, blocks.environments] for name in self.space.plated}
            sites = row_sites(
                self.model, values | own | {"environments": blocks.environments}, rows.values[blocks.places]
            )
            parts.append(log_density(sites)[:, blocks.weights > 0])
        return torch.cat(parts, 1)

    def standardise(self, codes: Tensor) -> None:
        """Keep the terms' units up with the latents of (E, rows, n) codes, whose scale moves as they are fitted.

        Terms that came with coefficients keep their units, as those would mean another curve in any others.
        """
        values, environments = self.estimates(), torch.arange(len(codes), device=codes.device)[:, None]
        z = self.mixing.given(values).unmix(codes, values["graph"], environments)[0].flatten(1, 2)
        z = z.clamp(*z.quantile(z.new_tensor([WINSORISED, 1 - WINSORISED]), 1, keepdim=True))
        units = torch.stack([z.mean(1), 1 / z.std(1)], 1)[:, None, None]
        fitted = self.values["curves"].any(-1, keepdim=True)
        read = (fitted & self.modes[0].terms.parents).any(-2, keepdim=True)
        self.mechanisms.units = units.where(units.isfinite() & ~read, self.mechanisms.units)

    @torch.no_grad()
    def fitted(self) -> list[Mode]:
        values, found = self.estimates(), []
        for k, mode in enumerate(self.modes):
            own = {name: values[name][k].double() for name in self.starts}
            own = {name: x if name in self.space.plated else x[0, 0] for name, x in own.items()}
            terms = replace(mode.terms, units=self.mechanisms.units[k, 0, 0].double())
            flow = self.mixing.flow.select(mode.layout.choice.new_tensor([k])).requires_grad_(False)
            found.append(Mode(flow, mode.values | own, terms, mode.layout))
        return found


def _as_matrices(values: Tensor) -> Tensor:
    """(modes, a, b), as the optimiser takes them."""
    return values.reshape(len(values), -1, values.shape[-1])


def _turned_on(prior: PriorHook, name: str, default: Distribution) -> Distribution:
    """A point estimate would stick in the spike of a coefficient that is off. The Laplace step weighs that instead."""
    law = prior(name, default)
    return law.on() if isinstance(law, ScaleMixture) else law


def _train(modes: list[Mode], targets: Tensor, codes: Rows, stage: Stage) -> list[tuple[Mode, Tensor]]:
    training, held_out, batch = codes[~codes.held_out], codes[codes.held_out], Batch(modes, targets, codes)
    total, rows = training.sizes.sum(), codes.batch_size(BATCH, LEAST_BATCH)
    sample = training.sample(SAMPLE_ROWS) if len(modes[0].terms) else None

    def held_out_loss() -> Tensor:
        """It includes the priors, as a fit that gives way to a narrow one has not got worse."""
        if sample is not None:
            batch.standardise(sample)
        loss = robust_loss(batch.log_densities(held_out), held_out, training.sizes / total)
        return loss - batch.log_prior() / total

    train(batch, lambda: batch.elbo(training.batch(rows), training.sizes) / total, held_out_loss, stage)
    with torch.no_grad():
        return list(zip(batch.fitted(), floored(batch.log_densities(held_out), held_out), strict=True))
