from dataclasses import replace

import numpy as np
import pytest
import torch

from pyro_crl import simulate
from pyro_crl._inference.initialise.ordered import _Ordered, divergences
from pyro_crl._inference.laplace.restarts import affine_laplace
from pyro_crl._inference.moments import measure
from pyro_crl._model.basis import Role
from pyro_crl._model.flow import Flow


def test_a_latent_that_its_parent_almost_fixes_has_the_largest_log_density_ratio(unmixed):
    truth = simulate(weights=[[0, 1], [0, 0]], noise_scales=[1, 0.05], intervened_means=[2, 2])
    estimate, codes = unmixed(truth)
    root, child = divergences(measure(estimate.flow, codes)[0], estimate.layout)
    # In the child's experiment, z₂ − z₁ has a mean square of 5. Both other environments give it a variance of 0.05².
    assert child == pytest.approx(5 / (2 * 0.05**2), rel=0.1) and root < child / 4


def test_the_saturated_model_takes_over_with_the_same_likelihood(unmixed):
    estimate, codes = unmixed(simulate(3, rows=200), "auto")
    layout, terms = estimate.layout, estimate.possible[estimate.possible.role <= Role.SCALE]
    order = torch.as_tensor(np.triu(np.ones((3, 3), bool), 1))
    model = _Ordered(Flow(2, 3), torch.stack([order, order.T]), layout.targets, terms).requires_grad_(False)
    for parameter in model.parameters(recurse=False):
        parameter += 0.3 * torch.randn_like(parameter)
    expected = model(codes.values, codes.environment)[0].sum(1)
    for copy, (point, units) in enumerate(zip(*model.points(), strict=True)):
        flow, own = model.flow.select(torch.tensor([copy])), replace(terms, units=units)
        laplace = affine_laplace(codes, flow, point, own, layout, layout.movable)
        assert laplace.model.log_likelihood(point) == pytest.approx(expected[copy].item(), rel=1e-4)
