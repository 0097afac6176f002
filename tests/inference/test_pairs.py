"""The expansion for many latents, against the dense one that comes from the scores, on few."""

from dataclasses import replace

import pytest
import torch
from pyro import poutine

from pyro_crl import Model, simulate
from pyro_crl._inference.laplace.expansion import Laplace, coefficients_of
from pyro_crl._inference.laplace.gaussian import Expansion
from pyro_crl._inference.laplace.pairs import PairwiseExpansion
from pyro_crl._inference.laplace.saturated import Saturated
from pyro_crl._inference.laplace.scores import expand

pytestmark = pytest.mark.usefixtures("unvalidated")


class Unconfounded(Model):
    """A model of many latents has no common causes."""

    def shared_sites(self):
        with poutine.block(hide=["confounding"]), poutine.condition(data={"confounding": torch.zeros(3)}):
            return {name: value for name, value in super().shared_sites().items() if name != "confounding"}


@pytest.fixture
def laplace_of(unmixed):
    def build(rows):
        """Two experiments share a target, and one has none."""
        targets = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]]
        mode, codes = unmixed(simulate(3, rows=rows, targets=targets, seed=2), model=Unconfounded)
        values = mode.values | {"drift_scale": torch.tensor(2)}
        return Laplace.at(Saturated.of(mode, codes, mode.layout.movable & False), values, {}, final=True)

    return build


def unit_steps(shared, own):
    for step in torch.eye(len(shared) + own.numel()).double():
        yield step[: len(shared)], step[len(shared) :].view_as(own)


def as_dense(found, shared, own):
    """The same quadratic, from how its gradient moves."""
    changes = found.changes

    def gradient(expansion):
        in_pairs = (changes.design.mT @ expansion.gradient[..., None]).flatten(1)
        in_own = own.new_zeros(len(own), own.shape[1] + 1).index_add(1, changes.places.flatten(), in_pairs)
        return torch.cat([changes.slope(expansion.gradient) + expansion.in_shapes, in_own[:, :-1].flatten()])

    slope, g = gradient(found), len(shared)
    whole = torch.stack([slope - gradient(found.moved(*step)) for step in unit_steps(shared, own)])
    blocks = whole[g:, g:].view(*own.shape, *own.shape).diagonal(dim1=0, dim2=2).movedim(-1, 0)
    parts = whole[:g, :g], whole[g:, :g].view(*own.shape, g), blocks
    return Expansion(found.value, slope[:g], slope[g:].view_as(own), *parts)


def test_the_gradient_is_the_dense_one(laplace_of):
    laplace = laplace_of(200)
    values = laplace.values_at([x + 0.1 * torch.randn_like(x) for x in laplace.flat])
    values |= {name: laplace.values[name] for name in ("drift", "offsets")}
    values["coefficients"].fill_diagonal_(0)
    dense = expand(laplace.saturated, values, in_offsets=False)
    found = as_dense(PairwiseExpansion.of(laplace.saturated, values), *laplace.flat)
    free = [scale > 0 for scale in laplace.prior.scales]
    free[0][-9::4] = False  # the weights' diagonal
    free[1][0, laplace.saturated.space.own["drift"]] = False  # the control fixes the latents' scales
    torch.testing.assert_close(found.value, dense.value, rtol=1e-5, atol=0)
    torch.testing.assert_close(found.shared[free[0]], dense.shared[free[0]], rtol=1e-4, atol=2e-3)
    torch.testing.assert_close(found.own[free[1]], dense.own[free[1]], rtol=1e-4, atol=2e-3)


def test_integrating_out_by_pairs_is_the_dense_gaussian_integral(laplace_of):
    laplace = laplace_of(200)
    found, prior = PairwiseExpansion.of(laplace.saturated, laplace.values), laplace.prior
    scales = prior.scales[0][:-9], prior.scales[1]
    pairwise, dense = (each.marginal(*scales) for each in (found, as_dense(found, *laplace.flat)))
    torch.testing.assert_close(vars(pairwise.likelihood), vars(dense.likelihood), rtol=1e-6, atol=1e-6)
    weights = 0.1 * torch.randn(1, 9).double()
    torch.testing.assert_close(*(each.complete(weights, False) for each in (pairwise, dense)))
    spreads = (each.complete(weights.expand(20_000, -1), True)[1].std(0) for each in (pairwise, dense))
    torch.testing.assert_close(*spreads, rtol=0.04, atol=0)
    variances = (each.variances(coefficients_of(dense.likelihood, prior)) for each in (pairwise, dense))
    torch.testing.assert_close(*variances, rtol=0.5, atol=0)


def test_the_weights_have_the_errors_that_outer_products_give(laplace_of):
    """On many rows that follow the model."""
    laplace = laplace_of(4000)
    laplace = replace(laplace, values=laplace.values | {"drift_scale": torch.tensor(0)})
    prior, free = laplace.prior, ~torch.eye(3, dtype=torch.bool).flatten()
    pairwise, dense = (
        each.marginal(prior.scales[0][:-9], prior.scales[1])
        .likelihood.precision[free][:, free]
        .inverse()
        .diagonal()
        .sqrt()
        for each in (PairwiseExpansion.of(laplace.saturated, laplace.values), laplace.local)
    )
    torch.testing.assert_close(pairwise, dense, rtol=0.05, atol=0)
