"""The weights of graphs, where the mixing is an unknown affine map and no flow can err."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import pad

from models import calibration, claims
from pyro_crl._inference.moments import Moments
from pyro_crl._inference.neural.heads import fit_heads, scores
from pyro_crl._inference.neural.hypotheses import Hypotheses
from pyro_crl._model.graphs import all_dags


def edge_probs(truth, layout):
    n, u = len(truth.graph), pad(torch.tensor(np.stack(list(truth.latents.values()))), (0, 1), value=1.0)
    moments, graphs = Moments((u.mT @ u)[None], torch.zeros(1)), torch.tensor(all_dags(n))
    first = torch.zeros(len(graphs), dtype=torch.long)
    heads = fit_heads(moments[first], torch.eye(n).double().expand_as(graphs), graphs, layout)
    probs = scores(Hypotheses(graphs, heads[None], first[None]), moments, layout, 1)[0].softmax(0)
    return torch.tensordot(probs, graphs.double(), 1).numpy()


def test_edges_in_doubt_are_true_as_often_as_they_are_said_to_be(layout_of):
    rows = []
    for truth in map(calibration.system, range(60)):
        pairs = ~np.eye(len(truth.graph), dtype=bool)
        rows += zip(edge_probs(truth, layout_of(truth.targets))[pairs], truth.graph[pairs], strict=True)
    found = pd.DataFrame(rows, columns=["p", "true"])
    doubtful = found[found.p < 0.95]
    assert doubtful.p.mean() == pytest.approx(doubtful.true.mean(), abs=0.04)
    assert claims.calibration_error(found) < 0.06 and found.true[found.p > 0.95].mean() > 0.95


def test_the_calibration_error_is_that_of_the_bins():
    found = pd.DataFrame({"p": [0.0, 0.04, 0.55, 1.0], "true": [0, 0, 1, 1]})
    assert claims.calibration_error(found) == pytest.approx((2 * 0.02 + 0.45) / 4)
