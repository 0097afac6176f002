"""Images, and rows that a network of the user's reads."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from torch import nn

import pyro_crl
from pyro_crl import _infer, metrics, plot, simulate
from pyro_crl._environments.images import channels_first
from pyro_crl._inference.encode import classifier
from pyro_crl._inference.encode.directions import informative_directions
from pyro_crl._inference.rows import Rows

NAMES = ["control", "<b>right</b>", "down"]
TARGETS = [[0, 0], [1, 0], [0, 1]]


@pytest.fixture(scope="module")
def scene():
    """A ball, whose distance to the right causes its distance down."""
    weights = [[0, 1], [0, 0]]
    return simulate(
        rows=800, weights=weights, targets=TARGETS, intervened_means=2, scene="balls", measurement_noise=0.05
    )


@pytest.fixture(scope="module")
def images(scene):
    return dict(zip(NAMES, scene.envs.values(), strict=True))


@pytest.fixture(scope="module")
def fitted(images):
    return pyro_crl.infer(images, observational="control", effort="quick", progress=False)


def spectra(rows=600, targets=TARGETS):
    """The heights of two peaks, under noise."""
    truth = simulate(rows=rows, weights=[[0, 1], [0, 0]], targets=targets, seed=4)
    peaks = np.exp(-(((np.arange(40) - np.array([[12], [24]])) / 5) ** 2))
    noise = np.random.default_rng(0).normal(size=(len(targets), rows, 40))
    return truth, [z @ peaks + 0.1 * each for z, each in zip(truth.latents.values(), noise, strict=True)]


class Reader(nn.Module):
    """Its copies all note what they are given in one list."""

    seen = []

    def __init__(self):
        super().__init__()
        self.fixed, self.free = nn.Linear(40, 20).requires_grad_(False), nn.Linear(20, 8)

    def forward(self, x):
        self.seen.append(x)
        return self.free(self.fixed(x.flatten(1)))


@pytest.fixture
def reader():
    Reader.seen.clear()
    return Reader()


@pytest.fixture
def unfitted(monkeypatch):
    """``infer``, for input that must be refused before any training."""
    monkeypatch.setattr(torch.optim, "AdamW", lambda *_: pytest.fail("The training began."))
    return lambda envs, **given: pyro_crl.infer(envs, progress=False, **given)


def test_images_give_their_latents_targets_and_graph(scene, fitted):
    assert fitted.latent_names == NAMES[1:]
    assert metrics.mcc(dict(enumerate(fitted.latents.values())), scene.latents) > 0.96
    assert fitted.target_probs == pytest.approx(np.array(TARGETS), abs=0.05) and fitted.edge_probs[0, 1] > 0.9
    assert "the 1,200 rows that the network was not trained on" in str(fitted) and "code 1" not in str(fitted)
    assert fitted.perturbed["down"].min() > 0.9 and not fitted.perturbed["control"].any()


def test_new_images_may_have_any_layout_and_size(images, fitted):
    some, expected = images["down"][:50], fitted.latents["down"][:50]
    for given in (some, torch.tensor(some).permute(0, 3, 1, 2), some.astype(float), list(some)):
        assert fitted.transform(given, "down") == pytest.approx(expected, abs=1e-3)
    assert fitted.transform(some.repeat(2, 1).repeat(2, 2), "down") == pytest.approx(expected, abs=0.1)
    assert fitted.transform(some[:0]).shape == (0, 2)
    assert fitted.attribute(images["down"][:300]).idxmax() == "down"
    for odd in (some[..., 0], some[:, :24]):
        with pytest.raises(ValueError, match="those that were fitted had"):
            fitted.transform(odd)


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ((9, 12), (1, 9, 12)),
        ((9, 12, 5), (5, 9, 12)),
        ((2, 9, 12), (2, 9, 12)),
        ((3, 500), None),
        ((40,), None),
    ],
)
def test_the_channels_are_the_shorter_axis(given, read):
    found = channels_first(np.zeros((4, *given)))
    assert (None if found is None else found.shape[1:]) == read


def test_a_fit_of_images_is_saved_whole(images, fitted, tmp_path):
    fitted.save(tmp_path / "fit")
    post = pyro_crl.load(tmp_path / "fit")
    assert str(post) == str(fitted)
    assert np.array_equal(post.transform(images["down"][:9]), fitted.transform(images["down"][:9]))
    with pytest.raises(ValueError, match="no network of your own"):
        pyro_crl.load(tmp_path / "fit", encoder=nn.Flatten())


def test_every_method_works_or_says_why_not(images, fitted):
    calls = [fitted.effects, fitted.loadings, lambda: fitted.sample(5), lambda: fitted.annotate(None)]
    calls += [lambda: fitted.log_prob(images["down"], "down"), lambda: plot.effects(fitted)]
    for call in calls:
        with pytest.raises(ValueError, match="only the codes that a network gives"):
            call()
    assert fitted.influence()["mean"].iloc[0] > 0.1 and len(fitted.suggest()) == 2
    assert len(fitted.to_frame()) == 2400 and fitted.to_arviz().posterior["edges"].shape[-2:] == (2, 2)
    assert "code 1" not in fitted._repr_html_()


def test_the_pictures_show_the_ball_moving(images, fitted):
    def centre(ax, axis):
        red = np.asarray(ax.images[0].get_array())[..., 0].astype(float)
        weights = (red - np.median(red)).clip(min=0) ** 2
        return np.average(np.arange(48), weights=weights.sum(axis))

    right, down = plot.changes(fitted).axes
    assert (right.get_title(), down.get_title()) == tuple(NAMES[1:])
    assert centre(right, 0) > 28 and centre(down, 1) > 26 and abs(centre(down, 0) - 22) < 4
    axes = plot.strips(fitted, images).axes
    for strip, axis in ((axes[:9], 0), (axes[9:], 1)):
        assert np.diff([centre(ax, axis) for ax in strip][::2]).min() > 0
    with pytest.raises(ValueError, match="Pass the same rows"):
        plot.strips(fitted, images | {"down": images["down"][:-1]})
    pyplot.close("all")


def test_the_report_has_rows_only_on_request(images, fitted, tmp_path):
    fitted.report(tmp_path / "plain.html")
    fitted.report(tmp_path / "rows.html", images=images)
    plain, rows = ((tmp_path / f"{name}.html").read_text(encoding="utf-8") for name in ("plain", "rows"))
    assert "mean row less the control" in plain and "code 1" not in plain and NAMES[1] not in plain
    assert rows.count("<img") == plain.count("<img") + 1


def test_a_copy_of_the_users_network_is_trained_and_saved(reader, tmp_path):
    truth, envs = spectra()
    envs, before = [x.reshape(-1, 2, 20) for x in envs], copy.deepcopy(reader.state_dict())
    post = pyro_crl.infer(envs, encoder=reader, effort="quick", progress=False)
    assert metrics.mcc(post.latents, truth.latents) > 0.97 and post.edge_probs[0, 1] > 0.9
    assert Reader.seen[0].dtype == torch.float32
    assert Reader.seen[0][0].numpy().tobytes() in {
        row.tobytes() for row in np.float32(envs).reshape(-1, 2, 20)
    }
    trained = post._record.encoder.network
    torch.testing.assert_close(reader.state_dict(), before, rtol=0, atol=0)
    assert reader.training and reader.free.weight.requires_grad
    assert torch.equal(trained.fixed.weight, reader.fixed.weight)
    assert not torch.equal(trained.free.weight, reader.free.weight)

    post.save(tmp_path / "fit")
    without = pyro_crl.load(tmp_path / "fit")
    assert str(without) == str(post)
    without.report(tmp_path / "report.html")
    with pytest.raises(ValueError, match=r"load\(path, encoder=Reader"):
        without.transform(envs[1])
    without.save(tmp_path / "again")
    again = pyro_crl.load(tmp_path / "again", encoder=Reader())
    assert again.transform(envs[1], 1) == pytest.approx(post.latents[1], abs=1e-4)
    reader.free = nn.Linear(20, 9)
    for other in (reader, nn.Flatten()):
        with pytest.raises(ValueError, match="an encoder of the class Reader"):
            pyro_crl.load(tmp_path / "fit", encoder=other)


def test_a_frozen_network_is_run_once_on_a_long_table(reader, hasty):
    _, envs = spectra(100)
    table = pd.DataFrame(np.concatenate(envs)).add_prefix("nm").assign(sample=np.repeat(list("cab"), 100))
    table = table.sample(frac=1, random_state=0)
    post = hasty(
        table, env_column="sample", observational="c", encoder=reader.requires_grad_(False), n_latents=2
    )
    assert sum(map(len, Reader.seen)) == 300
    frame = post.to_frame()
    assert frame.index.equals(table.index) and frame.environment.equals(table["sample"])
    reordered = table[table["sample"] == "c"].iloc[:, ::-1]
    assert post.transform(reordered, "c") == pytest.approx(post.latents["c"], abs=1e-4)
    whole, parts = (
        plot.strips(post, rows).axes[3].lines[0].get_ydata()
        for rows in (table, dict([*table.groupby("sample")]))
    )
    assert np.array_equal(whole, parts)
    pyplot.close("all")


def test_a_frozen_network_that_rescales_each_batch_fakes_nothing(rng):
    envs = 10 + rng.normal(size=(3, 250, 20))
    network = Returning(lambda x: x / x.max()).requires_grad_(False)
    assert not pyro_crl.infer(envs, encoder=network, effort="quick", progress=False).latent_names


def test_features_that_are_rarely_active_hide_no_latent(rng):
    envs = np.concatenate([rng.normal(size=(2, 400, 20)), rng.random((2, 400, 200)) < 0.002], -1)
    envs[1, :, :20] += 2 / 20**0.5
    post = pyro_crl.infer(envs, encoder=nn.Identity(), effort="quick", progress=False)
    assert post.target_probs.tolist() == [[0], [pytest.approx(1, abs=0.05)]]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_backbone_keeps_its_statistics_even_if_scripted(hasty, tmp_path):
    backbone = nn.Sequential(nn.Linear(40, 9), nn.BatchNorm1d(9)).requires_grad_(False)
    network, (_, envs) = torch.jit.script(nn.Sequential(backbone, nn.Linear(9, 5))), spectra(100)
    hasty(envs, encoder=network, n_latents=1).save(tmp_path / "fit")
    state = pyro_crl.load(tmp_path / "fit", encoder=network)._record.encoder.network.state_dict()
    changed = [name for name, value in network.state_dict().items() if not torch.equal(value, state[name])]
    assert changed == ["1.weight", "1.bias"]


def test_a_network_that_has_learned_its_rows_by_heart_fakes_nothing(monkeypatch, rng):
    """The training is not stopped here, so only the choice of the evidence can save the fit."""
    monkeypatch.setattr(classifier, "OVERFIT", np.inf)
    encode, found = _infer.encode_rows, []
    monkeypatch.setattr(_infer, "encode_rows", lambda *given: found.append(encode(*given)) or found[0])
    network = nn.Sequential(nn.Linear(300, 200), nn.ReLU())
    post = pyro_crl.infer(rng.normal(size=(3, 300, 300)), encoder=network, effort="quick", progress=False)
    codes, seen = found[0].data.values, ~found[0].unseen.view(3, -1).numpy()
    means = np.array([x[mask].mean(0) for x, mask in zip(codes, seen, strict=True)])
    assert np.ptp(means, axis=0).max() > 1.5
    assert not post.latent_names and "can't tell the environments apart" in str(post)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_the_directions_are_those_in_which_the_environments_differ(n):
    """The third differs only in its variance. Two experiments repeat the first, and one is null."""
    x = torch.randn(7, 2000, 6)
    x[1:4, :, 0] += torch.tensor([2.0, 1.0, -2.0])[:, None]
    x[4, :, 1] += 0.7 * (n > 1)
    x[5, :, 2] *= 2 if n > 2 else 1
    mixing = torch.randn(6, 6)
    directions = mixing @ informative_directions(Rows.split(list(x @ mixing)), 1, 6)
    assert directions.shape == (6, n) and directions[n:].abs().max() < 0.25


def with_nan(x):
    return np.where(np.arange(len(x))[:, None, None] == 7, np.nan, x)


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x)


BAD = {
    "Environment 1 has rows of the shape \\(9, 10\\)": (lambda a, b: [a, b[:, 1:]], {}),
    "row 80 has \\(9, 10\\)": (lambda a, b: [a, [*b[:79], b[79, 1:]]], {}),
    "Environment 1 has 59 rows": (lambda a, b: [a, b[:59]], {}),
    "Environment 1 has images with pixels that are missing": (lambda a, b: [a, with_nan(b)], {}),
    "pass a network as encoder=": (lambda a, b: [a[:, :3], b[:, :3]], {}),
    "40 rows are copies of others": (lambda a, b: [a, np.concatenate([a[:40], b])], {}),
    "79 rows are copies of others": (lambda a, b: [a, b[:1].repeat(80, 0)], {}),
    "convert them to one type": (lambda a, b: [a, (100 * b).astype(int)], {}),
    "Environment 0 has images with pixels that are missing": (lambda a, b: [np.ma.masked_less(a, -3), b], {}),
    "Environment 1 has rows of the shape \\(10, 10\\)": (lambda a, b: [a[:, 0], b], {}),
    "Environment 1 has more columns": (
        lambda a, b: [pd.DataFrame(a[:, 0, :5]), pd.DataFrame(b[:, 0])],
        {"encoder": nn.Identity()},
    ),
    "Pass an array of real numbers": (lambda a, b: [a, b.astype(str)], {}),
    "no model of counts, covariates or noise": (None, {"noise": True}),
    "at most 20 with images": (None, {"n_latents": 21}),
    "columns= chooses among named columns": (None, {"columns": [0, 1]}),
    "is not a network": (None, {"encoder": nn.Flatten}),
    "returns the shape \\(160, 10, 10\\)": (None, {"encoder": nn.Identity()}),
    "returns tuple": (None, {"encoder": Returning(lambda x: (x, x))}),
    "returns the shape \\(10, 10\\) for 160": (None, {"encoder": Returning(lambda x: x.mean(0))}),
    "output is not finite for some rows": (
        lambda a, b: [a, with_nan(b)],
        {"encoder": Returning(lambda x: x.flatten(1))},
    ),
    "fails on a float32 batch of the shape \\(160, 10, 10\\)": (None, {"encoder": nn.Linear(3, 3)}),
    "1 features, which are fewer": (None, {"encoder": Returning(lambda x: x[:, 0, :1]), "n_latents": 2}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_any_training(message, unfitted, rng):
    change, given = BAD[message]
    envs = list(rng.normal(size=(2, 80, 10, 10)))
    with pytest.raises(ValueError, match=message):
        unfitted(change(*envs) if change else envs, **given)


@pytest.mark.parametrize("kind", ["balls", "shape", "photograph"])
def test_each_latent_of_a_scene_shows_in_its_pixels(kind):
    truth = simulate(6, rows=1500, weights=np.zeros((6, 6)), targets=[[0] * 6], scene=kind)
    (x,), (z,) = truth.envs.values(), truth.latents.values()
    assert x.shape == (1500, 48, 48, 3) and x.dtype == np.uint8
    pixels = np.c_[x[:, 2::4, 2::4].reshape(1500, -1) / 255, np.ones(1500)]
    weights = np.linalg.solve(pixels[:1000].T @ pixels[:1000] + 0.1 * np.eye(433), pixels[:1000].T @ z[:1000])
    assert np.corrcoef((pixels[1000:] @ weights).T, z[1000:].T).diagonal(6).min() > 0.7


@pytest.mark.slow
def test_null_and_repeated_experiments_and_an_untargeted_attribute():
    targets = np.eye(3)[[0, 0, 1, 0, 0]] * np.array([0, 1, 1, 0, 1])[:, None]
    means = np.array([0, 2, -2, 0, 1.3])[:, None] * np.ones(3)
    weights = [[0, 1, 0], [0, 0, 0], [0, 0, 0]]
    truth = simulate(
        3, rows=1500, weights=weights, targets=targets, intervened_means=means, scene="photograph", seed=5
    )
    grey = np.stack([x.mean(-1) for x in truth.envs.values()]) + np.random.default_rng(0).normal(
        size=(5, 1500, 48, 48)
    )
    post = pyro_crl.infer(grey, progress=False)
    assert post.target_probs == pytest.approx(targets[:, :2], abs=0.1) and post.edge_probs[0, 1] > 0.9
