from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch

from pyro_crl import Simulation, simulate
from pyro_crl._inference.estimate import Estimate
from pyro_crl._inference.initialise.matching import match
from pyro_crl._inference.laplace.gaussian import Expansion
from pyro_crl._inference.laplace.restarts import approximate, expand, target_posterior
from pyro_crl._inference.laplace.saturated import Parameters
from pyro_crl._inference.moments import measure
from pyro_crl._inference.program import likely_targets
from pyro_crl._inference.proposals import Draws
from pyro_crl._inference.rows import Rows
from pyro_crl._inference.svi import SaturatedProgram
from pyro_crl._model.flow import Flow
from pyro_crl._model.mixing import Mixing
from pyro_crl._model.noisy import Variational
from pyro_crl._model.reduction import Reduction


def test_the_scores_are_the_gradient_of_the_pyro_model(layout_of):
    """Through a bent flow and residual layer, with cycles, offsets, heavy tails and an outlier."""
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
    estimate = Estimate(flow, match(measure(flow, rows, offsets)[0], offsets, layout), layout, 0.15)
    laplace = expand(estimate, 0, Draws.of(Reduction(3, 3), rows))
    bent = laplace.point.residual + 0.005 * torch.randn_like(laplace.point.residual)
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
    below = torch.ones(3, 4).tril(-1).index_fill(1, torch.tensor(3), 0).bool()
    expected = Parameters(
        mixing.weights.grad[0],
        drift.tails.grad[0, 0],
        mixing.outliers.grad[0, 0],
        program.mechanisms.weights.grad[0],
        program.mechanisms.interventions.grad[0],
        drift.standard.grad[0] / torch.where(below, 2**0.5, 1),
        mixing.offsets.grad[0],
        scores.instruments,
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


def test_proposed_codes_have_exactly_the_mean_and_covariance_of_the_guide():
    instruments, x = Variational(2, 6, 3).double(), torch.randn(5, 6).double()
    for parameter in instruments.encoder.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    codes, guide = instruments.propose(x, 1), instruments.guide(x, torch.tensor(1))
    centred = (codes - guide.mean).movedim(0, -1)
    torch.testing.assert_close(codes.mean(0), guide.mean)
    torch.testing.assert_close(centred @ centred.mT / len(codes), guide.covariance_matrix)


@pytest.mark.parametrize("seed", range(4))
def test_heavy_tails_give_null_experiments_no_target(seed, unmixed):
    targets = np.arange(8)[:, None] == 1
    latents = np.random.default_rng(seed).standard_t(3, (8, 4000, 1)) / 3**0.5 + 2 * targets[:, None]
    estimate, draws = unmixed(Simulation({}, dict(enumerate(latents)), np.zeros((1, 1)), targets))
    layout = replace(estimate.layout, log_prior=torch.zeros_like(estimate.layout.log_prior))
    probabilities = target_posterior(approximate(estimate, 0, draws), layout).exp()[:, 1]
    assert probabilities[1] > 0.99 and probabilities[2:].max() < 0.5


def test_the_targets_that_were_fitted_come_first_even_if_they_are_not_the_most_probable():
    log_probs = torch.tensor([[[0.2, 0.8, 0.0], [0.0, 0.0, 1.0]]]).log()
    candidates, kept = likely_targets(log_probs, torch.tensor([0, 2]))
    assert candidates.tolist() == [[0, 1], [2, 2]]
    assert kept.exp().flatten().tolist() == pytest.approx([0.2, 0.8, 0.5, 0.5])
