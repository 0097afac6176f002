import numpy as np
import pytest
import torch

from pyro_crl import simulate
from pyro_crl._inference.initialise.dimension import Count, count_latents
from pyro_crl._inference.rows import Rows


@pytest.mark.parametrize("mixing", ["tanh", "warp"])
@pytest.mark.parametrize(
    ("n", "d", "hit"),
    [
        (2, 10, [0, 0, 0, 1, 1, 1]),
        (2, 6, [0, 0, 0, 1, 1, 1]),
        (2, 2, [0, 0, 0, 1, 1, 1]),
        (3, 12, [0, 1, 2, 0, 1, 2, 0, 1, 3, 3]),
        (3, 3, [0, 2]),
        (4, 20, [0, 1, 2]),
        (8, 8, range(8)),
    ],
)
def test_the_count_is_the_dimension_and_not_the_number_of_experiments(n, d, hit, mixing):
    targets = np.eye(n + 1, n, dtype=bool)[[n, *hit]]
    envs = simulate(n, n_columns=d, rows=2000, targets=targets, mixing=mixing).envs
    assert count_latents(Rows.split([torch.tensor(x) for x in envs.values()]), len(hit), 1, d).n == n


def test_a_mechanism_with_little_noise_is_no_missing_dimension():
    def count(**arguments):
        envs = simulate(rows=5000, n_columns=3, **arguments).envs
        return count_latents(Rows.split([torch.tensor(x) for x in envs.values()]), 3, 1, 3).given_targets(2).n

    fork = [[0, 1, 1], [0, 0, 0], [0, 0, 0]]
    assert count(n_latents=3, weights=fork, noise_scales=[1, 1e-3, 1e-3], intervened_scales=1) == 3
    assert count(n_latents=2, targets=[[0, 0], [1, 0], [0, 1], [0, 1]]) == 2


def test_noisy_columns_leave_the_count_to_the_targets():
    count = count_latents(Rows.split([torch.randn(3000, 30).double()]), 6, 1, 20)
    assert count.n == 6 and count.given_targets(2) == Count(2, 1, runner_up=6)
    assert Count(3, 3).given_targets(2).n == 3
