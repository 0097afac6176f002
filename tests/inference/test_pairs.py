"""The expansion for many latents, against the dense one, on few."""

from dataclasses import replace

import pytest
import torch

from pyro_crl import simulate
from pyro_crl._inference.laplace.gaussian import Expansion
from pyro_crl._inference.laplace.pairs import PairwiseExpansion
from pyro_crl._inference.laplace.restarts import affine_laplace


@pytest.fixture
def laplace_of(unmixed):
    def build(rows):
        """Two experiments share a target, and one has none."""
        targets = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]]
        estimate, codes = unmixed(simulate(3, rows=rows, targets=targets, seed=2))
        codes, flow, layout = (
            replace(codes, values=codes.values.double()),
            estimate.flow.double(),
            estimate.layout,
        )
        return affine_laplace(
            codes, flow, estimate.points[0], estimate.terms_of(0), layout, layout.movable & False
        )

    return build


def unit_steps(point):
    shared, own = point.flat()
    for step in torch.eye(len(shared) + own.numel()).double():
        yield step[: len(shared)], step[len(shared) :].view_as(own)


def as_dense(found, point):
    """The same quadratic, from how its gradient moves."""
    changes, (shared, own) = found.changes, point.flat()

    def gradient(expansion):
        in_pairs = (changes.design.mT @ expansion.gradient[..., None]).flatten(1)
        in_own = own.new_zeros(len(own), own.shape[1] + 1).index_add(1, changes.places.flatten(), in_pairs)
        return torch.cat([changes.slope(expansion.gradient) + expansion.in_shapes, in_own[:, :-1].flatten()])

    slope, g = gradient(found), len(shared)
    whole = torch.stack([slope - gradient(found.moved(*step)) for step in unit_steps(point)])
    blocks = whole[g:, g:].view(*own.shape, *own.shape).diagonal(dim1=0, dim2=2).movedim(-1, 0)
    parts = whole[:g, :g], whole[g:, :g].view(*own.shape, g), blocks
    return Expansion(found.value, slope[:g], slope[g:].view_as(own), *parts)


def test_the_gradient_is_the_dense_one(laplace_of):
    laplace = laplace_of(200)
    point = laplace.prior.allowing(
        laplace.point.like(*(x + 0.1 * torch.randn_like(x) for x in laplace.point.flat()))
    )
    dense = laplace.model.expand(point, in_offsets=False)
    found = as_dense(PairwiseExpansion.of(laplace.model, point), point)
    for name in ("value", "shared", "own"):
        torch.testing.assert_close(getattr(found, name), getattr(dense, name), rtol=1e-5, atol=1e-5)


def test_integrating_out_by_pairs_is_the_dense_gaussian_integral(laplace_of):
    laplace = laplace_of(200)
    found, prior = PairwiseExpansion.of(laplace.model, laplace.point), replace(laplace.prior, drift=0.05)
    scales = prior.scales[0][: -prior.coefficients], prior.scales[1]
    pairwise, dense = (each.marginal(*scales) for each in (found, as_dense(found, laplace.point)))
    torch.testing.assert_close(vars(pairwise.likelihood), vars(dense.likelihood), rtol=1e-6, atol=1e-6)
    weights = 0.1 * torch.randn(1, 9).double()
    torch.testing.assert_close(*(each.complete(weights, False) for each in (pairwise, dense)))
    spreads = (each.complete(weights.expand(20_000, -1), True)[1].std(0) for each in (pairwise, dense))
    torch.testing.assert_close(*spreads, rtol=0.04, atol=0)


def test_the_weights_have_the_errors_that_outer_products_give(laplace_of):
    """On many rows that follow the model."""
    laplace = laplace_of(4000).climbed()
    prior, free = replace(laplace.prior, drift=0.01), laplace.prior.edges.flatten() > 0
    scales = prior.scales[0][: -prior.coefficients], prior.scales[1]
    pairwise, dense = (
        each.marginal(*scales).likelihood.precision[free][:, free].inverse().diagonal().sqrt()
        for each in (PairwiseExpansion.of(laplace.model, laplace.point), laplace.local)
    )
    torch.testing.assert_close(pairwise, dense, rtol=0.05, atol=0)
