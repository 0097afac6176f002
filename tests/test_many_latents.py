"""More than twenty latents."""

import numpy as np
import pytest

from pyro_crl import infer, load, metrics, simulate


@pytest.mark.slow
def test_they_are_counted_found_and_saved(tmp_path):
    """In enough columns for a screen, and with more experiments than a screen has latents."""
    truth = simulate(22, n_columns=30, rows=1000, mixing="linear", seed=3)
    post = infer(truth.envs, effort="quick", progress=False)
    assert len(post.latent_names) == 22
    order = metrics.match(post.latents, truth.latents)
    assert metrics.mcc(post.latents, truth.latents) > 0.98
    assert metrics.shd(post.map_graph, truth.graph, order) == 0
    assert post.edge_probs[np.ix_(order, order)][~truth.graph].max() < 0.5
    assert post.check().ok and "linear, as always beyond 20 latents" in post.summary()
    post.save(path := tmp_path / "fit")
    assert np.array_equal(load(path).transform(truth.envs[1]), post.transform(truth.envs[1]))


def test_noise_leaves_room_for_fewer(two_are_many, hasty):
    envs = simulate(2, n_columns=12, rows=300, measurement_noise=0.3, mixing="linear").envs
    with pytest.raises(ValueError, match="measurement noise.*may be 1 latents, and 2 are asked for"):
        hasty(envs, n_latents=2)
    assert len(hasty(envs).latent_names) == 1
