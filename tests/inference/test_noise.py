import numpy as np
import pytest
import torch

from pyro_crl import simulate
from pyro_crl._environments.knowledge import Knowledge
from pyro_crl._inference.initialise.axes import principal_axes
from pyro_crl._inference.initialise.noise.decision import has_noise
from pyro_crl._inference.initialise.noise.prior import CodePrior, NoiseTerms
from pyro_crl._inference.initialise.noise.reliability import reliabilities
from pyro_crl._inference.initialise.reduce import fit_reduction
from pyro_crl._inference.initialise.targets import without_the_unchanged
from pyro_crl._inference.layout import Layout
from pyro_crl._inference.moments import Moments
from pyro_crl._inference.rows import Rows
from pyro_crl._inference.training import Stage
from pyro_crl._model.flow import MarginalFlow

PROBE = Stage("", 0.005, 200, 0.02, False)


def rows_of(tables):
    return Rows.split([torch.as_tensor(x) for x in tables])


def is_noisy(tables):
    rows = rows_of(tables)
    return has_noise(rows, 2, lambda: fit_reduction(rows, 2, PROBE))


def measured(tables, max_targets=1):
    rows, n = rows_of(tables), tables[0].shape[1]
    knowledge = Knowledge(n, max_targets, (), {0: None}, tuple(range(len(tables))), None)
    return Moments.of(rows.values.T[None], rows.values.T[:1], rows), Layout.of(knowledge, n, 0, "cpu")


@pytest.mark.parametrize(("columns", "noise"), [(3, 0), (3, 0.2), (8, 0), (8, 0.1), (300, 0.3)])
def test_noise_is_told_from_curvature(columns, noise):
    envs = simulate(2, n_columns=columns, rows=1000, measurement_noise=noise, seed=3).envs
    assert is_noisy(envs.values()) == (noise > 0)


def test_a_column_of_noise_alone_or_a_clamped_one_calls_for_the_noise_model(rng):
    envs = list(simulate(2, n_columns=4, rows=1000, seed=3).envs.values())
    assert is_noisy([np.column_stack([x, rng.normal(size=1000)]) for x in envs])
    envs[1][:, 0] = 3
    assert is_noisy(envs)


def test_the_main_axes_of_many_columns_are_the_exact_ones():
    x = (torch.randn(500, 4) @ torch.randn(4, 600) + 0.3 * torch.randn(500, 600)).double()
    (values, axes), (exact_values, exact_axes) = principal_axes(x), torch.linalg.eigh(x.T @ x)
    assert torch.allclose(values[-4:], exact_values[-4:])
    assert (axes[:, -4:] * exact_axes[:, -4:]).sum(0).abs().min() > 0.9999


def test_a_reliability_is_the_share_of_variance_that_two_draws_have_in_common():
    terms = NoiseTerms(torch.eye(3, 4) / 2, torch.zeros(1, 3, 4), torch.zeros(1, 3, dtype=torch.bool))
    gaps = (
        (6 * torch.tensor([2.0, 0.1, 3.0])).sqrt().diag()
    )  # half of their mean square is the guide's variance
    shares = reliabilities(gaps / 2, -gaps / 2, CodePrior(MarginalFlow(1, 3), terms))
    assert shares.sort().values.tolist() == pytest.approx([0.25, 0.5, 0.975])


def test_only_an_environment_like_the_control_is_denied_a_target(rng):
    tables = rng.normal(size=(4, 2000, 2))
    tables[1, :, 0] += 1
    tables[3, :, 1] *= 2
    layout = without_the_unchanged(*measured(list(tables)), 4)
    assert layout.log_prior[:, 1:].isfinite().any(1).tolist() == [False, True, False, True]
