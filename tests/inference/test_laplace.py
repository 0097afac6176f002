from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_crl import Mechanism, Simulation, simulate
from pyro_crl._inference.initialise.matching import match
from pyro_crl._inference.laplace.gaussian import Expansion
from pyro_crl._inference.laplace.parameters import Parameters
from pyro_crl._inference.laplace.restarts import affine_laplace, approximate, target_posterior, with_cosines
from pyro_crl._inference.program import likely_targets
from pyro_crl._inference.rows import Rows
from pyro_crl._inference.svi import SaturatedProgram
from pyro_crl._model.escapes import Escaping, log_odds_of
from pyro_crl._model.families import terms_of
from pyro_crl._model.flow import Flow, MarginalFlow, through
from pyro_crl._model.mixing import Mixing
from pyro_crl._model.residual import amplitude_scales, random_frequencies


def bendable(laplace):
    frequencies = random_frequencies(laplace.point.residual / 2)
    return with_cosines(
        laplace, frequencies, amplitude_scales(torch.ones_like(laplace.point.tails), len(frequencies))
    )


class Smooth(Mechanism):
    def shapes(self, n):
        return {"gain": (n,), "log_width": ()}

    def law(self, parents, gain, log_width):
        return dist.Normal((gain * parents.tanh()).sum(-1), 2 * log_width.exp())


def curved(estimate):
    """With every term on."""
    estimate = estimate.with_terms(estimate.allowed)
    (point,) = estimate.points
    return replace(estimate, points=[replace(point, curves=0.05 * torch.randn_like(point.curves))])


@pytest.mark.parametrize("mechanisms", ["linear", "flow", Smooth])
def test_the_scores_are_the_gradient_of_the_pyro_model(mechanisms, layout_of, monkeypatch):
    """Through a bent flow and residual layer, with cycles, offsets, heavy tails and an outlier."""
    monkeypatch.setattr("pyro_crl._inference.svi.FEEDBACK_COST", 0)
    truth = simulate(3, rows=40, seed=1)
    x, layout, flow = (
        torch.tensor(np.stack(list(truth.latents.values()))),
        layout_of(truth.targets),
        Flow(1, 3),
    )
    x[1, 0] = 30
    for parameter in flow.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    rows, offsets = Rows.split(list(x.float())), 0.1 * torch.randn(1, 4, 3) * layout.movable[:, None]
    estimate = curved(match(flow, rows, offsets, layout, terms_of(mechanisms, 3)))
    laplace = bendable(
        affine_laplace(rows, flow, estimate.points[0], estimate.terms_of(0), layout, layout.movable, 0.15)
    )
    bent = laplace.point.residual.clone()
    bent[:, 4:] = 0.005 * torch.randn_like(bent[:, 4:])
    point = replace(laplace.point, residual=bent, tails=torch.tensor([1.0, 0.0, -0.5]).double())
    found = laplace.model.expand(point)
    scores = point.like(found.shared, found.own)

    program = SaturatedProgram(replace(estimate, points=[point]), layout.log_prior)
    mixing = Mixing(flow, bent[None], laplace.model.frequencies, layout.movable)
    mixing.set(1.0, point.offsets[None], point.outliers[None])
    program.model._observation, drift = mixing, program.drift.requires_grad_()
    drift.scale.fill_(1)
    model, guide = program.double().sites()
    site = (
        pyro.poutine.trace(pyro.poutine.replay(model, pyro.poutine.trace(guide).get_trace(x)))
        .get_trace(x)
        .nodes["x"]
    )
    value = site["fn"].log_prob(x).sum()
    value.backward()
    assert found.value.item() == pytest.approx(value.item(), rel=1e-5)
    in_residual = mixing.weights.grad[0].clone()  # the linear part carries the cosines along
    in_residual[:, :3] += in_residual[:, 4:] @ torch.linalg.solve(bent[:, :3], bent[:, 4:]).T
    below = torch.ones(3, 4).tril(-1).index_fill(1, torch.tensor(3), 0).bool()
    expected = Parameters(
        in_residual,
        drift.tails.grad[0, 0],
        mixing.outliers.grad[0, 0],
        scores.noise,
        program.mechanisms.weights.grad[0],
        program.mechanisms.curves.grad[0] if len(estimate.terms) else scores.curves,
        program.mechanisms.interventions.grad[0],
        drift.standard.grad[0] / torch.where(below, 2**0.5, 1),
        mixing.offsets.grad[0],
        scores.escapes,
    )
    scores = replace(
        scores, weights=scores.weights.fill_diagonal_(0), offsets=scores.offsets * layout.movable[:, None]
    )
    for name, gradient in vars(expected).items():
        torch.testing.assert_close(getattr(scores, name), gradient, rtol=2e-3, atol=2e-2, msg=name)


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


def test_the_expansion_has_the_slope_of_the_likelihood_and_an_information_that_is_not_negative(unmixed):
    """Away from the first estimate, with a drift and an error of the codes."""
    estimate, codes = unmixed(simulate(3, rows=200, seed=2), "flow")
    estimate = curved(estimate)
    codes, flow, layout = (
        replace(codes, values=codes.values.double()),
        estimate.flow.double(),
        estimate.layout,
    )
    point = replace(estimate.points[0], noise=0.3 * torch.randn(3, 3).double())
    laplace = bendable(affine_laplace(codes, flow, point, estimate.terms_of(0), layout, layout.movable))
    model, point = laplace.model, laplace.point
    at = [x + 0.01 * torch.randn_like(x) for x in point.flat()]
    found = model.expand(point.like(*at))
    for _ in range(5):
        shared, own = (1e-6 * torch.randn_like(x) for x in at)
        above, below = (
            model.log_likelihood(point.like(at[0] + s * shared, at[1] + s * own)) for s in (1, -1)
        )
        assert (above - below) / 2 == pytest.approx(
            (found.shared @ shared + (found.own * own).sum()).item(), rel=1e-4
        )
    between = found.between.flatten(0, 1)
    rows = [found.among_shared, between.T], [between, torch.block_diag(*found.among_own)]
    information = torch.cat([torch.cat(row, 1) for row in rows])
    torch.testing.assert_close(information, information.T)
    assert torch.linalg.eigvalsh(information)[0] > -1e-6


def test_the_cosines_say_nothing_of_the_weights(unmixed):
    """Other latents with the same noise terms fit the control alike, and must have the same prior, bent or not."""
    estimate, codes = unmixed(simulate(2, rows=200, seed=2))
    layout = estimate.layout
    laplace = bendable(
        affine_laplace(codes, estimate.flow, estimate.points[0], estimate.terms_of(0), layout, layout.movable)
    )
    bent = laplace.point.residual.clone()
    bent[:, 3:] = 0.01 * torch.randn_like(bent[:, 3:])
    change = torch.tensor([[1.0, 0.7], [-0.2, 1.0]]).double()
    other = torch.cat([change @ bent[:, :3], bent[:, 3:]], 1)
    before, after = (laplace.model.weights(replace(laplace.point, residual=each)) for each in (bent, other))
    torch.testing.assert_close(after, change @ before)


@pytest.mark.parametrize("seed", range(4))
def test_heavy_tails_give_null_experiments_no_target(seed, unmixed):
    targets = np.arange(8)[:, None] == 1
    latents = np.random.default_rng(seed).standard_t(3, (8, 4000, 1)) / 3**0.5 + 2 * targets[:, None]
    estimate, codes = unmixed(Simulation({}, dict(enumerate(latents)), np.zeros((1, 1)), targets))
    layout = replace(estimate.layout, log_prior=torch.zeros_like(estimate.layout.log_prior))
    probabilities = target_posterior(approximate(estimate, 0, codes), layout).exp()[:, 1]
    assert probabilities[1] > 0.99 and probabilities[2:].max() < 0.5


def test_emptying_a_tail_without_rows_is_no_evidence_of_a_term(unmixed):
    """By the outer products of scores alone, two of these straight edges have a curve the other way."""
    for seed in range(6):
        truth = simulate(rows=1500, weights=[[0, 1.2], [0, 0]], intervened_means=[-2, 2], seed=seed)
        estimate, codes = unmixed(truth, "auto")
        assert not approximate(estimate, 0, codes).probable.any()


def test_the_targets_that_were_fitted_come_first_even_if_they_are_not_the_most_probable():
    log_probs = torch.tensor([[[0.2, 0.8, 0.0], [0.0, 0.0, 1.0]]]).log()
    candidates, kept = likely_targets(log_probs, torch.tensor([0, 2]))
    assert candidates.tolist() == [[0, 1], [2, 2]]
    assert kept.exp().flatten().tolist() == pytest.approx([0.2, 0.8, 0.5, 0.5])


def test_a_sample_keeps_the_rows_of_a_small_environment(unmixed):
    truth = simulate(rows=2000)
    estimate, codes = unmixed(replace(truth, latents=truth.latents | {2: truth.latents[2][:20]}))
    laplace = approximate(estimate, 0, codes).laplace
    assert [len(z) for _, z in laplace.model.sample(laplace.point, 100)] == pytest.approx(
        [500, 500, 20], rel=0.1
    )


def test_with_escapes_and_an_error_for_each_row_the_likelihood_is_a_mixture_of_normals(layout_of):
    """Its gradient is checked too, against finite differences, once a drift and a curve are added."""
    truth = simulate(2, rows=30, seed=1)
    layout, flow = layout_of(truth.targets), MarginalFlow(1, 2).double()
    roots = 0.5 * torch.randn(90, 2, 2).double()
    rows = Rows.split([torch.tensor(z) for z in truth.latents.values()])
    rows = replace(rows, errors=roots @ roots.mT)
    estimate = match(flow, rows, torch.zeros(1, 3, 2), layout, terms_of("location_scale", 2))
    point = replace(
        estimate.points[0],
        noise=torch.tensor([[0.6, 0.1], [0.3, 0.5]]).double(),
        escapes=torch.randn(3, 1).double(),
        tails=torch.full((2,), -4.0).double(),
        outliers=torch.tensor([-20.0]).double(),
    )
    model = affine_laplace(rows, flow, point, estimate.terms_of(0), layout, layout.movable).model

    maps, linear = point.noise_maps(layout.targets)[rows.environment, :, 0], point.residual[:, :2]
    y, log_det = through(flow, rows.values)
    errors, z = (
        linear @ (point.noise @ point.noise.T + rows.errors) @ linear.T,
        y @ linear.T + point.residual[:, 2],
    )
    laws = [
        dist.MultivariateNormal(-(back @ own[..., 2:])[..., 0], back @ back.mT + errors)
        for own, back in ((maps[:, k], maps[:, k, :, :2].inverse()) for k in (0, -1))
    ]
    exact = Escaping(*laws, log_odds_of(point.escapes[rows.environment, 0])).log_prob(z) + log_det
    assert model.log_likelihood(point) == pytest.approx(
        (exact.sum() + 90 * linear.slogdet()[1]).item(), rel=1e-5
    )

    terms = replace(estimate.allowed, units=model.terms.units)[:1]
    point = replace(point, curves=0.1 * torch.randn(1, terms.size).double(), drift=0.1 + point.drift)
    model, point = replace(model, terms=terms), point.like(*point.flat())
    found = model.expand(point, in_offsets=False)
    for _ in range(4):
        step = point.like(*map(torch.randn_like, point.flat()))
        shared, own = replace(
            step, offsets=0 * step.offsets, tails=0 * step.tails, outliers=0 * step.outliers
        ).flat()
        ends = [
            model.log_likelihood(point.like(point.flat()[0] + h * shared, point.flat()[1] + h * own))
            for h in (1e-6, -1e-6)
        ]
        assert (ends[0] - ends[1]) / 2e-6 == pytest.approx(
            float(found.shared @ shared + (found.own * own).sum()), rel=1e-4
        )
