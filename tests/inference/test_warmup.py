import numpy as np
import pytest
import torch
from scipy import stats

from pyro_crl._inference.initialise.warmup import Regressions


def test_each_coordinate_has_its_own_weighted_regression_and_t(rng):
    y, weights = rng.normal(size=(3, 3)) @ rng.normal(size=(3, 50)) + 2, rng.uniform(size=(3, 50))
    expected, freedom = np.zeros(50), [3.0, 7.0, 40.0]
    for j, own in enumerate(weights):
        inputs = np.vstack([np.ones(50), y[:j]]).T
        errors = y[j] - inputs @ np.linalg.solve(inputs.T * own @ inputs, inputs.T * own @ y[j])
        expected += stats.t.logpdf(errors, freedom[j], scale=np.average(errors**2, weights=own) ** 0.5)

    values = torch.tensor(y)[None, None]
    found = Regressions.weighted(values, torch.tensor(weights)[None, None])
    density = found.log_prob(found.squares(values), torch.tensor(freedom).double()[:, None])
    assert density[0, 0].numpy() == pytest.approx(expected)
