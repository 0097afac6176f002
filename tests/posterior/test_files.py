import uuid

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from pyro_crl import infer, load, simulate
from pyro_crl._posterior.saving import files, indices

pytestmark = pytest.mark.usefixtures("few_predictions")


def reloaded(post, folder):
    post.save(folder / "fit.crl")
    return load(str(folder / "fit.crl"))


def assert_same(a, b, x):
    assert a.summary() == b.summary() and a.environments == b.environments
    assert np.array_equal(a.graphs, b.graphs) and np.array_equal(a.graph_probs, b.graph_probs)
    assert np.array_equal(a.transform(x), b.transform(x))
    pd.testing.assert_frame_equal(a.to_frame(), b.to_frame(), check_freq=False)
    assert a.check() == b.check() and np.array_equal(a.sample(5, seed=0)[0], b.sample(5, seed=0)[0])
    first, second = a.to_arviz().posterior, b.to_arviz().posterior
    assert all(first[name].equals(second[name]) for name in first.data_vars)


def test_everything_works_after_loading_twice(post, frames, tmp_path):
    loaded = reloaded(reloaded(post, tmp_path), tmp_path)
    assert_same(post, loaded, frames["drug"])
    assert np.array_equal(post.log_prob(frames["drug"], "heat"), loaded.log_prob(frames["drug"], "heat"))
    assert post.influence().equals(loaded.influence())
    assert post.attribute(frames["drug"]).equals(loaded.attribute(frames["drug"]))
    assert [path.name for path in tmp_path.iterdir()] == ["fit.crl"]


def test_an_autoencoder_is_saved(wide, tmp_path):
    assert_same(wide[1], reloaded(wide[1], tmp_path), wide[0][1])


@pytest.mark.parametrize(
    ("mechanisms", "n"),
    [
        ("location_scale", 2),
        ("flow", 3),
        *(pytest.param(kind, 6, marks=pytest.mark.slow) for kind in ("linear", "flow")),
    ],
)
def test_every_kind_of_fit_is_saved(mechanisms, n, hasty, tmp_path):
    envs = simulate(n, rows=100).envs
    post = hasty(envs, mechanisms=mechanisms, targets={e: f"V{e}" for e in range(1, n + 1)})
    loaded = reloaded(post, tmp_path)
    assert_same(post, loaded, envs[1])
    assert loaded.mechanisms == mechanisms and np.array_equal(post.edge_probs, loaded.edge_probs)
    assert np.array_equal(post.log_prob(envs[0], 1), loaded.log_prob(envs[0], 1))


def test_odd_names_survive(truth, tmp_path):
    columns = pd.MultiIndex.from_tuples([("a", 1), ("é", 2)])
    names = [0.5, ("drug", 10), "environment"]
    envs = {
        name: pd.DataFrame(x[:300], columns=columns)
        for name, x in zip(names, truth.envs.values(), strict=True)
    }
    post = infer(envs, observational=0.5, mechanisms="linear", effort="quick", progress=False)
    assert post.target_probs.max(0).min() > 0.9  # so the latents take these names
    assert list(post.to_frame().columns) == ["environment_", ("drug", 10), "environment"]
    assert_same(post, reloaded(post, tmp_path), envs[0.5])


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.Index([0.1, 0.1, np.nan], name=7),
        pd.Index(["01", "1", "=A1"], name="index"),
        pd.to_datetime([1, 2, 4], utc=True).tz_convert("Europe/Berlin"),
        pd.to_timedelta([1, 2, 3], unit="s"),
        pd.CategoricalIndex(["b", "a", "b"]),
        pd.CategoricalIndex([3, None, 1], [3, 2, 1], ordered=True),
        pd.CategoricalIndex(pd.period_range("2026-01", periods=3, freq="M")),
        pd.CategoricalIndex(pd.date_range("2026", periods=3, tz="Europe/Berlin").tolist()),
        pd.MultiIndex.from_arrays([pd.Categorical(pd.period_range("2026", periods=2, freq="D")), ["a", "b"]]),
        pd.MultiIndex.from_arrays([["a", "a", "b"], [1, 2, 1]], names=["plate", None]),
    ],
)
def test_row_indices_survive(index):
    pd.testing.assert_index_equal(indices.unpack(indices.pack(index), tuple(index.names)), index)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([1, "a"]),
        pd.CategoricalIndex([1, "a"]),
        pd.Index([10**30, 1]),
        pd.Index([1j]),
        pd.Index([uuid.UUID(int=1)]),
        pd.CategoricalIndex(pd.cut([1, 5], 2)),
    ],
)
def test_exotic_row_labels_are_saved_as_text_with_a_warning(index):
    with pytest.warns(UserWarning, match="saved as text"):
        assert indices.unpack(indices.pack(index), (None,)).tolist() == [str(label) for label in index]


def test_a_failed_save_leaves_the_old_file(post, tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    path = tmp_path / "fit.crl"
    path.write_bytes(b"old")
    monkeypatch.setattr(files.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        post.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: content[:-5000] + bytes([content[-5000] ^ 1]) + content[-4999:],
        lambda content: content.replace(b"heat", b"cold"),
        lambda content: safetensors.torch.save({"x": torch.zeros(1)}),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(spoil, post, tmp_path):
    post.save(path := tmp_path / "fit.crl")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match="not a saved posterior, or is damaged"):
        load(path)


def test_a_newer_format_and_missing_paths_are_named(post, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", 99)
        post.save(tmp_path / "fit.crl")
    with pytest.raises(ValueError, match="version 99.*Upgrade"):
        load(tmp_path / "fit.crl")
    with pytest.raises(FileNotFoundError, match="no file"):
        load(tmp_path / "other.crl")
    with pytest.raises(IsADirectoryError, match="is a folder. Pass the file"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        post.save(tmp_path / "absent" / "fit.crl")


def test_the_names_in_a_file_are_those_of_the_format(post, tmp_path):
    post.save(tmp_path / "fit.crl")
    linear = "coefficients coefficients_scale_tril log_precision precision_shape"
    linear += " intervened_mean intervened_log_precision intervened_rows"
    groups = {
        "": "edges prior_links order effects loadings held_out perturbed signs",
        "graphs.": "edges log_prior log_probs",
        "targets.": "candidates log_prior log_probs",
        "columns.": "mean scale",
        "reduction.": "down up",
        "flow.": "whitening affine coupling.hidden coupling.output",
        "flow.columns.": "knots start bends",
        "flow.spline.": "knots start bends",
        "residual.": "frequencies scales",
        "offsets.": "movable",
        "sites.": "unmixing residual offset_scale outliers drift_scale drift_precision tails confounding",
        "environment_sites.": "offsets drift",
        "draws.sites.": "outliers tails confounding",
        "draws.": "edges weights curvature intercept noise_scale intervened_mean intervened_scale",
        "latents.": "0 1 2",
        "index.": "0 1 2",
        **{f"mechanisms.0.{name}.": "values index" for name in linear.split()},
    }
    expected = {start + name for start, names in groups.items() for name in names.split()}
    assert set(safetensors.torch.load_file(tmp_path / "fit.crl")) == expected
