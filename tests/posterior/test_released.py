"""Files that a release saved must open, and mean what they did."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import pyro_crl
from pyro_crl._posterior.saving.version_1 import _prior_links

FOLDER = Path(__file__).with_name("released")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
EXPECTED_2 = json.loads((FOLDER / "expected_version_2.json").read_text())
# Migration moves a part of a deep flow's bends here. The latents show that its splines stay the same.
MIGRATED = {"version_2_many_latents.safetensors": "flow.spline.start"}

# Format 4 holds these as the values of the model's sites.
SITES = {"residual.weights", "tails", "outliers", "escapes", "offsets.standard", "offsets.scale"}
SITES |= {"drift.standard", "drift.scale", "drift.factors"}


class Saturating(pyro_crl.Mechanism):
    def shapes(self, n):
        return {"gain": (n,), "log_width": ()}

    def law(self, parents, gain, log_width):
        return dist.Laplace((2 * gain * parents.tanh()).sum(-1), 0.7 * log_width.exp())


class Normal(pyro_crl.Noise):
    def log_prob(self, x, signal, scale):
        return dist.Normal(signal, scale).log_prob(x)

    def sample(self, signal, scale):
        return torch.normal(signal, scale)


OWN = {
    "version_2_own_mechanism.safetensors": {"mechanisms": Saturating},
    "version_2_own_noise.safetensors": {"noise": Normal()},
}


def assert_same_sites(old, saved):
    """Work back from the sites to the tensors of the earlier formats."""
    found = {}
    if "escapes" in old:
        found["escapes"] = (saved["environment_sites.escapes"] + 1) / 1.4
    if "tails" in old:
        scale = torch.tensor([0.01, 0.025, 0.05, 0.12, 0.3])[saved["sites.drift_scale"]]
        offsets = torch.tensor([0, 0.03, 0.15])[saved["sites.offset_scale"]]
        found |= {
            "residual.weights": torch.cat([saved["sites.unmixing"], saved["sites.residual"]], 1),
            "tails": saved["sites.tails"],
            "outliers": (saved["sites.outliers"] + 6) / 2,
            "drift.scale": scale,
            "drift.factors": saved["sites.drift_precision"].rsqrt(),
            "offsets.scale": offsets,
        }
        moved = old["offsets.standard"][0] * offsets * old["offsets.movable"][:, None]
        torch.testing.assert_close(saved["environment_sites.offsets"][:, 0], moved)
        shifts = old["drift.standard"][0, :, 0, -1] * scale * old["drift.factors"][0]
        torch.testing.assert_close(saved["environment_sites.drift"][:, 0, 1], shifts)
    for key, values in found.items():
        assert values.flatten().tolist() == pytest.approx(old[key].flatten().tolist(), abs=1e-6), key


@pytest.mark.parametrize("name", EXPECTED_2)
def test_a_file_of_format_2_gives_the_same_answers_and_loses_nothing(name, tmp_path):
    post, expected = pyro_crl.load(FOLDER / name, **OWN.get(name, {})), EXPECTED_2[name]
    x = pd.DataFrame(expected["x"], columns=expected["columns"])
    found = {
        "latents": post.transform(x),
        "edge_probs": post.edge_probs[:3, :3],
        "target_probs": post.target_probs[:6, :3],
        "effects": post.effects()[["effect", "low", "high"]][:3],
        "loadings": post.loadings().iloc[:3, :3],
    }
    for key, values in found.items():
        assert np.ravel(values) == pytest.approx(np.ravel(expected[key]), rel=1e-6, abs=1e-5), key
    if "log_prob" in expected:  # under noise it is sampled
        assert post.log_prob(x[:2], 1) == pytest.approx(expected["log_prob"], abs=0.5 if post.noise else 1e-5)

    post.save(tmp_path / name)
    assert str(pyro_crl.load(tmp_path / name)) == str(post)
    old, saved = (load_file(folder / name) for folder in (FOLDER, tmp_path))
    assert_same_sites(old, saved)
    assert old.keys() - saved.keys() <= SITES
    for key in old.keys() - SITES - {MIGRATED.get(name)}:
        if not key.startswith("index."):  # Parquet's bytes hold the version of the library that wrote them
            torch.testing.assert_close(saved[key], old[key], rtol=0, atol=0, equal_nan=True, msg=key)
    before, after = (
        json.loads(safe_open(folder / name, "pt").metadata()["pyro_crl"]) for folder in (FOLDER, tmp_path)
    )
    assert before | {"version": after["version"]} == {key: after[key] for key in before}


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
    assert post.links().prior.tolist() == [0.5] and post.links().probability[0] == pytest.approx(
        post.edge_probs.sum()
    )
    post.save(tmp_path / name)
    assert str(pyro_crl.load(tmp_path / name)) == str(post)


@pytest.mark.parametrize("name", EXPECTED)
def test_every_tensor_of_a_released_file_is_in_the_fit_that_it_opens_as(name, tmp_path):
    pyro_crl.load(FOLDER / name).save(tmp_path / name)
    saved = load_file(tmp_path / name)
    held = [
        saved[key.replace(".index", ".values")][index]
        for key, index in saved.items()
        if key.endswith(".index")
    ]
    held += [*saved.values(), *saved["graphs.log_probs"], *saved["targets.log_probs"]]
    old = {
        key: x for key, x in load_file(FOLDER / name).items() if not key.startswith(("index.", "mechanisms."))
    }
    assert [
        key for key, x in old.items() if not any(x.shape == y.shape and torch.equal(x, y) for y in held)
    ] == []


@pytest.mark.parametrize("name", ["version_1_linear.safetensors", "version_1_noisy.safetensors"])
def test_a_linear_fit_of_format_1_still_gives_draws_and_intervals(name, few_predictions):
    post = pyro_crl.load(FOLDER / name)
    assert np.isfinite(post.influence()[["mean", "low", "high"]]).all(axis=None)
    edges = post.to_arviz().posterior["weights"].to_numpy() != 0
    assert edges.mean((0, 1)) == pytest.approx(post.edge_probs, abs=0.05)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0.2", 0.2), ("np.float64(0.2)", 0.2), ("{('a', 'b'): 1}", 1), ("Counter({})", np.nan)],
)
def test_the_prior_of_a_link_is_read_from_the_arguments_of_format_1(text, expected):
    header = {"latent_names": ["a", "b"], "provenance": {"arguments": {"edge_prior": text}}}
    assert _prior_links(header)[0, 1].item() == pytest.approx(expected, nan_ok=True)
