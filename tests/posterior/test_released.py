"""Files that a release saved must open, and mean what they did."""

import json
from pathlib import Path

import numpy as np
import pytest

import pyro_crl

FOLDER = Path(__file__).with_name("released")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_file_gives_the_same_answers(name, tmp_path):
    post, expected = pyro_crl.load(FOLDER / name), {key: np.array(x) for key, x in EXPECTED[name].items()}
    assert post.environments == ["control", "drug", "heat"] and post.to_frame().shape == (150, 3)
    assert post.transform(expected["x"]) == pytest.approx(expected["latents"], abs=1e-5)
    assert post.edge_probs == pytest.approx(expected["edge_probs"], abs=1e-5)
    assert post.loadings().to_numpy() == pytest.approx(expected["loadings"], abs=1e-5)
    if "log_prob" in expected:  # under noise it is sampled
        assert post.log_prob(expected["x"], "drug") == pytest.approx(
            expected["log_prob"], abs=0.5 if post.noise else 1e-5
        )
    post.save(tmp_path / name)
    assert str(pyro_crl.load(tmp_path / name)) == str(post)
