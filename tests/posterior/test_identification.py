import numpy as np
import pytest

from pyro_crl._posterior.identification import coverage, perfection


@pytest.mark.parametrize(
    ("targets", "groups", "result"),
    [
        (np.eye(3, 2), [0, 1, 2], "Theorem 4.1"),
        (np.eye(4, 3), [0, 1, 2, 3], "conjecture of §6"),
        (np.eye(3)[[0, 1, 2, 0, 1, 2]], [0, 1, 2, 0, 1, 2], "Theorem 4.3"),
        (np.eye(3)[[0, 1, 2, 0, 1]], [0, 1, 2, 0, 1], "No result"),
        (np.eye(2)[[0, 1, 0, 1]], [0, 1, 2, 3], "No result"),
        ([[0, 0], [1, 0], [1, 1]], [0, 1, 2], "No result"),
    ],
)
def test_the_result_that_covers_a_layout(targets, groups, result):
    assert result in coverage(np.array(targets, bool), groups)


def test_perfection_is_largely_assumed_unless_each_latent_has_two_experiments():
    assert "Largely assumed" in perfection(np.eye(2, dtype=bool)[[0, 0, 1]])
    assert "checked against" in perfection(np.eye(2, dtype=bool)[[0, 0, 1, 1]])
