"""Each tutorial runs with shortcuts, and must still show what its text says."""

import os
from pathlib import Path

import matplotlib
import pyro
import pytest
from matplotlib import pyplot

import pyro_crl

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[1] / "tutorials"


@pytest.fixture
def run(monkeypatch):
    infer = pyro_crl.infer

    def names(number, **shortcuts):
        shortcuts = shortcuts or {"effort": "quick"}
        monkeypatch.setattr(pyro_crl, "infer", lambda envs, **given: infer(envs, **given | shortcuts))
        (path,) = FOLDER.glob(f"{number}_*.py")
        source, found = path.read_text(encoding="utf-8"), {}
        with pyro.get_param_store().scope(), matplotlib.rc_context():
            exec(compile(source, path, "exec"), found)
        return found

    yield names
    pyplot.close("all")


def test_first_steps(run):
    found = run(1, effort="default")
    post = found["post"]
    assert post.edges().iloc[0].tolist() == ["drug", "heat", pytest.approx(1, abs=0.05)]
    assert post.check().ok and post.attribute(found["drug"][:300]).idxmax() == "drug"


def test_the_model_in_pyro(run):
    compared = run(2, effort="default")["compared"]
    plain, steady, usual = (compared.xs(method, level="method") for method in compared.index.unique("method"))
    assert (plain - steady).abs().max(axis=None) < 0.15
    assert (plain - usual).drop(0.3).abs().max(axis=None) < 0.15
    assert 0.4 < usual["1 → 2"][0.3] < steady["1 → 2"][0.3]
    assert plain["1 → 2"][0.0] < 0.25 and plain["1 → 2"][1.0] > 0.95


def test_identifiability(run):
    found = run(3)
    assert set(found["scores"].idxmax()) == {"A → B"} and found["paired"].edge_probs[0, 1] > 0.9
    assert found["fooled"].check().ok and not found["fooled"].map_graph.any()
    assert not found["both"].check().ok


@pytest.mark.skipif("PYRO_CRL_DATA" not in os.environ, reason="PYRO_CRL_DATA is not set")
def test_the_light_tunnel(run):
    post = run(4, mechanisms="linear", noise=True)["post"]  # a quick fit can merge two lamps
    assert post.loadings().abs().idxmax()[["run 4", "run 5"]].tolist() == ["angle_1", "angle_2"]
    assert post.edge_probs.max() < 0.9


def test_your_own_mechanism(run):
    found = run(5)
    assert found["post"].edge_probs[0, 1] > 0.9
    scores = found["scores"]
    assert scores.loc["MCC"].idxmax() == "Saturating" and abs(scores.iloc[0].diff().iloc[1]) < 0.02
    assert found["post"].perturbed["agonist"].mean() > 0.95 > found["linear"].perturbed["agonist"].mean()


@pytest.mark.skipif("PYRO_CRL_DATA" not in os.environ, reason="PYRO_CRL_DATA is not set")
def test_a_crispr_screen(run):
    pytest.importorskip("scanpy")
    found = run(6)
    targets, effects, verdict = found["targets"], found["effects"], found["post"].check()
    assert targets.loc[["IFNGR1", "IFNGR2", "JAK2", "STAT1"], found["pathway"]].min() > 0.9
    assert targets.loc["SMAD4"].drop(found["pathway"]).max() > 0.9
    assert effects.high["IFNGR1"][["JAK2", "STAT1"]].max() < -0.5
    assert effects.high["IRF1", "JAK2"] < -0.5 and abs(effects.effect["IRF1", "STAT1"]) < 0.25
    assert found["receptor"].obs.kind.value_counts()["IFNGR1, escaped"] / 1341 == pytest.approx(0.27, abs=0.1)
    assert verdict.targets_ok and not verdict.graph_ok


def test_censored_readings(run):
    found = run(7)
    scores = found["scores"]
    assert scores.MCC.min() > 0.96 and scores["heat → drug"].max() < 0.2 and scores["checks pass"].all()
    assert scores["drug → heat"].min() > 0.5 and scores["drug → heat"]["Censored"] > 0.9
    assert (found["expected"] - found["clipped"]).abs().max(axis=None) < 0.04


def test_images(run):
    found = run(8, effort="default")
    post = found["post"]
    assert post.latent_names == ["A", "B", "C"] and post.check().ok
    assert post.edge_probs[0, 1] > 0.9 and post.links().verdict.eq("linked").sum() == 1
    assert pyro_crl.metrics.mcc(post.latents, found["true_latents"]) > 0.95
