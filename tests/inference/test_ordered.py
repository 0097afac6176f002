import numpy as np
import pytest
import torch

from pyro_crl import simulate
from pyro_crl._inference.initialise.ordered import _Ordered, divergences
from pyro_crl._inference.initialise.rewiring import rewirings
from pyro_crl._inference.laplace.saturated import Saturated
from pyro_crl._inference.moments import measure
from pyro_crl._model.basis import Role
from pyro_crl._model.families import terms_of
from pyro_crl._model.flow import Flow


def test_a_latent_that_its_parent_almost_fixes_has_the_largest_log_density_ratio(unmixed):
    truth = simulate(weights=[[0, 1], [0, 0]], noise_scales=[1, 0.05], intervened_means=[2, 2])
    start, codes = unmixed(truth)
    root, child = divergences(measure(start.flow, codes)[0], start.layout)
    # In the child's experiment, z₂ − z₁ has a mean square of 5. Both other environments give it a variance of 0.05².
    assert child == pytest.approx(5 / (2 * 0.05**2), rel=0.1) and root < child / 4


def edges(graphs):
    return [sorted(map(tuple, graph.nonzero().tolist())) for graph in graphs]


def test_a_fork_is_rewired_into_both_chains_and_first_across_its_closer_edge():
    fork, allowed = torch.tensor([[0, 1, 1], [0, 0, 0], [0, 0, 0]]).bool(), ~torch.eye(3, dtype=torch.bool)
    precisions = torch.tensor([1.0, 5, 20])
    assert edges(rewirings(fork, precisions, allowed, 9)) == [
        [(0, 1), (0, 2)],
        [(0, 2), (2, 1)],
        [(0, 1), (1, 2)],
    ]
    assert edges(rewirings(fork, precisions, allowed, 1)) == [[(0, 1), (0, 2)], [(0, 2), (2, 1)]]
    assert edges(rewirings(fork, precisions, allowed.triu(), 9)) == [[(0, 1), (0, 2)], [(0, 1), (1, 2)]]


def test_the_saturated_model_takes_over_with_the_same_likelihood(unmixed, unvalidated):
    start, codes = unmixed(simulate(3, rows=200), "auto")
    layout, terms = start.layout, terms_of("auto", 3)
    terms = terms[terms.role <= Role.SCALE]
    order = torch.as_tensor(np.triu(np.ones((3, 3), bool), 1))
    model = _Ordered(Flow(2, 3), torch.stack([order, order.T]), layout.targets, terms).requires_grad_(False)
    for parameter in model.parameters(recurse=False):
        parameter += 0.3 * torch.randn_like(parameter)
    expected = model(codes.values, codes.environment)[0].sum(1)
    for copy, mode in enumerate(model.modes(layout)):
        saturated = Saturated.of(mode, codes, layout.movable)
        assert saturated.log_likelihood(saturated.completed(mode.values)) == pytest.approx(
            expected[copy].item(), rel=1e-4
        )
