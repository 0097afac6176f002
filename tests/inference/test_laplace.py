from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_crl import Mechanism, Model, Simulation, simulate
from pyro_crl._inference.initialise.matching import match
from pyro_crl._inference.laplace import scores
from pyro_crl._inference.laplace.at_mode import with_cosines
from pyro_crl._inference.laplace.expansion import Laplace
from pyro_crl._inference.laplace.gaussian import Block, Expansion
from pyro_crl._inference.laplace.hierarchy import refined
from pyro_crl._inference.laplace.saturated import Saturated
from pyro_crl._inference.laplace.targets import propose
from pyro_crl._inference.program import likely_targets
from pyro_crl._inference.rows import Rows
from pyro_crl._inference.traces import log_density, row_sites, single
from pyro_crl._model.curved import Curved
from pyro_crl._model.escapes import Escaping
from pyro_crl._model.families import terms_of
from pyro_crl._model.flow import Flow, MarginalFlow, through
from pyro_crl._model.mixing import Mixing

pytestmark = pytest.mark.usefixtures("unvalidated")


def laplace_at(mode, codes, **values):
    mode = replace(mode, values=mode.values | values)
    return Laplace.at(Saturated.of(mode, codes, mode.layout.movable), mode.values, {}, final=True)


class Smooth(Mechanism):
    def shapes(self, n):
        return {"gain": (n,), "log_width": ()}

    def law(self, parents, gain, log_width):
        return dist.Normal((gain * parents.tanh()).sum(-1), 2 * log_width.exp())


@pytest.mark.parametrize("mechanisms", ["linear", "flow", Smooth])
def test_the_expansion_is_that_of_the_model_with_its_flow_row_by_row(mechanisms, layout_of, monkeypatch):
    """Through a bent flow and residual layer, with cycles, offsets, a drift, heavy tails, escapes and an outlier."""
    monkeypatch.setattr("pyro_crl._inference.rows.BLOCK_ROWS", 5)
    truth, flow = simulate(3, rows=14, seed=1), Flow(1, 3)
    tables = [torch.tensor(z).float()[: 11 + e] for e, z in truth.latents.items()]
    tables[1][0] = 30
    for parameter in flow.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    rows, layout, possible = (
        Rows.split(tables),
        layout_of(truth.targets),
        terms_of(mechanisms, 3).to(torch.zeros(()).double()),
    )
    mode = match(flow, rows, 0.1 * torch.randn(4, 3) * layout.movable[:, None], layout, possible)
    mode = mode.with_terms(possible.within(layout.allowed))
    laplace = with_cosines(laplace_at(mode, rows, escapes=torch.zeros(4, 1)), torch.ones(3).double())
    saturated, (shared, own) = laplace.saturated, (x + 0.005 * torch.randn_like(x) for x in laplace.flat)
    values = laplace.values_at((shared, own))

    layer = saturated.first, saturated.frequencies, saturated.scales, layout.movable
    parts = (
        layout.allowed[None],
        layout.targets[:, None],
        Curved("flow", saturated.terms),
        Mixing(flow, *layer),
    )
    model, each, total = Model._with_departures(*parts, escapes=True).float(), [], 0
    for x, e in zip(rows.values, rows.environment, strict=True):
        inputs = shared.clone().requires_grad_(), own.clone().requires_grad_()
        sites = saturated.space.of_environments(single(laplace.values_at(inputs)), e[None])
        total += (density := log_density(row_sites(model, sites, x[None, None])).sum()).item()
        each.append(torch.cat([slope.flatten() for slope in torch.autograd.grad(density, inputs)]))
    each, found = torch.stack(each), scores.expand(saturated, values)

    assert [found.value.item(), saturated.log_likelihood(values)] == pytest.approx([total] * 2, rel=1e-5)
    torch.testing.assert_close(
        torch.cat([found.shared, found.own.flatten()]), each.sum(0), rtol=2e-3, atol=5e-3
    )
    between, among = (
        found.between.flatten(0, 1),
        found.among_shared - scores.missed_curvature(saturated, found.shared).diag(),
    )
    information = torch.cat(
        [torch.cat([among, between.T], 1), torch.cat([between, torch.block_diag(*found.among_own)], 1)]
    )
    torch.testing.assert_close(information, each.T @ each, rtol=2e-3, atol=2e-2)

    monkeypatch.setattr(scores, "INFORMATION_ROWS", 24)  # the gradient still takes all rows
    sampled = scores.expand(saturated, values)
    for name in ("value", "shared", "own"):
        torch.testing.assert_close(getattr(sampled, name), getattr(found, name), rtol=2e-3, atol=5e-3)


def test_integrating_out_by_environment_is_the_dense_gaussian_integral():
    environments, own, shared, weights = 3, 2, 5, 2
    size = shared + environments * own
    rows = torch.randn(environments, 30, size).double()
    for e in range(environments):
        rows[e, :, shared:] *= torch.arange(environments * own) // own == e
    precision, slope = (rows.mT @ rows).sum(0), torch.randn(size).double()
    blocks = precision[shared:, shared:].view(environments, own, environments, own).diagonal(dim1=0, dim2=2)
    parts = (
        precision[:shared, :shared],
        precision[shared:, :shared].view(environments, own, shared),
        blocks.movedim(-1, 0),
    )
    expansion = Expansion(
        torch.tensor(1.5).double(), slope[:shared], slope[shared:].view(environments, own), *parts
    )
    scales = torch.rand(size).double().index_fill(0, torch.tensor([1, 6]), 0)
    marginal = expansion.marginal(scales[: shared - weights], scales[shared:].view(environments, own))

    w, kept = torch.randn(weights).double(), torch.arange(shared - weights, shared)
    free = (scales.index_fill(0, kept, 0) > 0).nonzero()[:, 0]
    inner, pull = (
        precision[free][:, free] + scales[free].pow(-2).diag(),
        slope[free] - precision[free][:, kept] @ w,
    )
    mean = torch.linalg.solve(inner, pull)
    exact = 1.5 + slope[kept] @ w - w @ precision[kept][:, kept] @ w / 2 + pull @ mean / 2
    exact = exact - inner.logdet() / 2 - scales[free].log().sum()
    left = marginal.likelihood
    assert (left.constant + left.slope @ w - w @ left.precision @ w / 2).item() == pytest.approx(exact.item())
    drawn = torch.cat([part.flatten(1) for part in marginal.complete(w.expand(40_000, -1), random=True)], 1)
    torch.testing.assert_close(drawn[:, free].mean(0), mean, atol=0.01, rtol=0)
    torch.testing.assert_close(drawn[:, free].T.cov(), inner.inverse(), atol=0.002, rtol=0)
    assert not drawn[:, [1, 6]].any()

    covariance = scales[:, None] * (torch.eye(size) + scales[:, None] * precision * scales).inverse() * scales
    variances = marginal.variances(Block.of(left.slope, left.precision, scales[kept]))
    torch.testing.assert_close(torch.cat([each.flatten() for each in variances]), covariance.diagonal())


@pytest.mark.parametrize(
    "law", [dist.Laplace(0.0, 0.01), dist.StudentT(3.0, 0.0, 0.02), dist.Gamma(2.0, 40.0)]
)
def test_a_prior_that_is_not_normal_gives_the_evidence_of_a_quadrature(law, unmixed):
    """Of one site, with all others held."""

    class Shifted(Model):
        def shared_sites(self):
            return super().shared_sites() | {"shift": pyro.sample("shift", law)}

        def noise_law(self, sites):
            return dist.Normal(sites["shift"][..., None] - 0.05, 1.0)

    laplace = laplace_at(*unmixed(simulate(rows=1000), model=Shifted))
    laplace = replace(
        laplace, widths={name: 0.0 for name in laplace.saturated.space.shapes if name != "shift"}
    )
    grid = torch.linspace(-0.0495, 0.1505, 201).double()
    grid = grid[law.support.check(grid)]
    heights = torch.tensor(
        [laplace.saturated.log_likelihood(laplace.values | {"shift": x}) for x in grid]
    ).double()
    exact = (heights + law.log_prob(grid)).logsumexp(0) + np.log(0.001)
    found, correction = refined(laplace.climbed())
    idle = (found.prior.sites[name] for name in ("drift_precision", "tails"))
    of_factors = sum(site["fn"].log_prob(site["value"]) for site in idle)
    assert (
        found.marginal(found.prior).likelihood.constant + correction - of_factors
    ).item() == pytest.approx(exact.item(), abs=0.2)


def test_the_cosines_say_nothing_of_the_weights(unmixed):
    """Other latents with the same noise terms fit the control alike, and must have the same prior, bent or not."""
    laplace = with_cosines(laplace_at(*unmixed(simulate(2, rows=200, seed=2))), torch.ones(2).double())
    values = single(laplace.values | {"residual": 0.01 * torch.randn_like(laplace.values["residual"])})
    change, y = torch.tensor([[1.0, 0.7], [-0.2, 1.0]]), torch.randn(9, 2)
    before, after = (
        laplace.saturated.mixing.given(values | {"unmixing": each}).layer(y).latents
        for each in (values["unmixing"], change @ values["unmixing"])
    )
    torch.testing.assert_close(after, before @ change.T)


@pytest.mark.parametrize("seed", range(4))
def test_heavy_tails_give_null_experiments_no_target(seed, approximated):
    targets = np.arange(8)[:, None] == 1
    latents = np.random.default_rng(seed).standard_t(3, (8, 4000, 1)) / 3**0.5 + 2 * targets[:, None]
    found = approximated(Simulation({}, dict(enumerate(latents)), np.zeros((1, 1)), targets))
    found.laplace.saturated.layout.log_prior.zero_()
    probabilities = propose(found).exp()[:, 1]
    assert probabilities[1] > 0.99 and probabilities[2:].max() < 0.5


def test_emptying_a_tail_without_rows_is_no_evidence_of_a_term(approximated):
    """By the outer products of scores alone, two of these straight edges have a curve the other way."""
    for seed in range(6):
        truth = simulate(rows=1500, weights=[[0, 1.2], [0, 0]], intervened_means=[-2, 2], seed=seed)
        assert not approximated(truth, "auto").probable.any()


def test_the_targets_that_were_fitted_come_first_even_if_they_are_not_the_most_probable():
    log_probs = torch.tensor([[[0.2, 0.8, 0.0], [0.0, 0.0, 1.0]]]).log()
    candidates, kept = likely_targets(log_probs, torch.tensor([0, 2]))
    assert candidates.tolist() == [[0, 1], [2, 2]]
    assert kept.exp().flatten().tolist() == pytest.approx([0.2, 0.8, 0.5, 0.5])


def test_a_sample_keeps_the_rows_of_a_small_environment(unmixed):
    truth = simulate(rows=2000)
    laplace = laplace_at(*unmixed(replace(truth, latents=truth.latents | {2: truth.latents[2][:20]})))
    assert [len(z) for z in laplace.unmixed.sample(100)] == pytest.approx([500, 500, 20], rel=0.1)


def test_with_escapes_and_an_error_for_each_row_the_likelihood_is_a_mixture_of_normals(layout_of):
    truth = simulate(2, rows=30, seed=1)
    layout, flow, roots = layout_of(truth.targets), MarginalFlow(1, 2), 0.5 * torch.randn(90, 2, 2)
    rows = replace(
        Rows.split([torch.tensor(z).float() for z in truth.latents.values()]), errors=roots @ roots.mT
    )
    mode = match(flow, rows, torch.zeros(3, 2), layout, terms_of("linear", 2).to(torch.zeros(()).double()))
    given = {"code_error": torch.tensor([[0.6, 0.1], [0.3, 0.5]]), "escapes": torch.randn(3, 1)}
    laplace = laplace_at(mode, rows, **given, tails=torch.full((2,), -4.0), outliers=torch.tensor(-46.0))
    values, (y, log_det) = single(laplace.values), through(flow, rows.values)

    linear, root = values["unmixing"][:, :2], values["code_error"]
    errors, laws = linear @ (root @ root.T + rows.errors) @ linear.T, []
    means, precisions = (
        values[name][rows.environment, 0] for name in ("intervened_mean", "intervened_precision")
    )
    for targeted in layout.targets[rows.environment], torch.zeros(90, 2, dtype=torch.bool):
        effects = (torch.eye(2) - values["coefficients"][:, :2] * ~targeted[..., None]).inverse()
        covariance = effects @ (1 / precisions).where(targeted, 1).diag_embed() @ effects.mT
        laws.append(
            dist.MultivariateNormal((effects @ (means * targeted)[..., None])[..., 0], covariance + errors)
        )
    exact = Escaping(*laws, values["escapes"][rows.environment, 0]).log_prob(
        y @ linear.T + values["unmixing"][:, 2]
    )
    exact = (exact + log_det + linear.slogdet()[1]).sum()
    assert laplace.saturated.log_likelihood(laplace.values) == pytest.approx(exact.item(), rel=1e-5)
