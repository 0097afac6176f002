import numpy as np
import pytest
import torch
from scipy import stats

from pyro_crl import simulate
from pyro_crl._inference.effort import EFFORTS
from pyro_crl._inference.initialise.warmup import Regressions, warm_up
from pyro_crl._inference.moments import nearest_plane
from pyro_crl._inference.rows import Rows
from pyro_crl._inference.training import Stage
from pyro_crl._model.flow import Flow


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


@pytest.mark.parametrize("mixing", ["linear", "tanh"])
def test_only_a_linear_mixing_ends_after_the_first_look_and_the_output_keeps_its_scale(mixing):
    x = torch.tensor(np.stack(list(simulate(3, rows=2000, mixing=mixing, seed=4).envs.values())))
    rows, stage = Rows.split(list(x.float())), Stage("warming up", 0.03, 150, 0, False)
    movable, pairs = torch.arange(4) > 0, torch.zeros(0, 2, dtype=torch.long)
    flow = Flow.joined([flow for flow, _ in warm_up(rows, movable, pairs, EFFORTS["default"], stage)])
    assert any(curve.stage == "warming up" for curve in stage.curves) == (mixing == "tanh")
    y = flow(rows.values.T)[0].detach()
    assert y.mean(-1).abs().max() < 1 and y.std(-1).log().abs().max() < 1
    assert all(
        (nearest_plane(rows.values, each.T)[1].abs().max() < 0.01) == (mixing == "linear") for each in y
    )
