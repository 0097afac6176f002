"""The probabilities of edges, where the latents are given but the model allows for any mixing."""

import numpy as np
import pandas as pd
import pytest

from models.scores import calibration
from models.systems.doubtful import small


def test_edges_in_doubt_are_true_as_often_as_they_are_said_to_be(approximated, graphs_of):
    rows = []
    for truth in map(small, range(120)):
        pairs = ~np.eye(len(truth.graph), dtype=bool)
        rows += zip(graphs_of(approximated(truth)).edges[0].numpy()[pairs], truth.graph[pairs], strict=True)
    found = pd.DataFrame(rows, columns=["p", "true"])
    doubtful = found[found.p < 0.95]
    assert doubtful.p.mean() == pytest.approx(doubtful.true.mean(), abs=0.04)
    assert calibration.calibration_error(found) < 0.06 and found.true[found.p > 0.95].mean() > 0.95


def test_the_calibration_error_is_that_of_the_bins():
    found = pd.DataFrame({"p": [0.0, 0.04, 0.55, 1.0], "true": [0, 0, 1, 1]})
    assert calibration.calibration_error(found) == pytest.approx((2 * 0.02 + 0.45) / 4)
