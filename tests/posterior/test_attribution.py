import numpy as np
import pytest

from pyro_crl import simulate

CHAIN = np.eye(3, k=1) * 1.5


@pytest.fixture
def known(exact):
    truth = simulate(3, rows=5000, weights=CHAIN, noise_scales=1)
    return exact(list(truth.latents.values()), truth.graph, truth.targets)


def rows(rng, shift=0, scale=1, weights=CHAIN):
    return (rng.normal(size=(500, 3)) * scale + shift) @ np.linalg.inv(np.eye(3) - weights)


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        ({}, ""),
        ({"shift": [1, 0, 0]}, "a"),
        ({"scale": [1, 1.6, 1]}, "b"),
        ({"weights": CHAIN * [1, 0.5, 1]}, "b"),
        ({"shift": [1, 0, -1]}, "ac"),
        ({"shift": [1, 0, -1], "scale": [0, 1, 1]}, "ac"),
    ],
)
def test_root_causes_are_told_from_what_moved_downstream(change, changed, known, rng):
    found = known.attribute(rows(rng, **change))
    hit = np.array([name in changed for name in found.index])
    assert found.index.tolist() == list("abc") and (found[hit] > 0.95).all() and (found[~hit] < 0.3).all()


def test_a_wild_row_is_no_change(known, rng):
    x = rows(rng)
    x[0] = [1e6, 0, -1e3]
    assert known.attribute(x).max() < 0.3


def test_a_fitted_experiment_is_attributed_to_its_target(post, frames):
    for name in post.latent_names:
        found = post.attribute(frames[name][["v", "u"]][:300])
        assert found[name] > 0.99 and found.drop(name).max() < 0.5
    with pytest.raises(ValueError, match="3 rows.*at least 20"):
        post.attribute(frames["heat"][:3])
