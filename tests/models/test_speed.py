import pickle
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from models.speed import baseline, run
from models.speed.cases import CASES
from models.systems import clean
from pyro_crl import simulate


@pytest.mark.skipif(not find_spec("zuko"), reason="needs zuko")
def test_the_baseline_learns(monkeypatch):
    monkeypatch.setattr(baseline, "BATCH", 256)
    step = baseline.paper_step(np.stack(list(clean.paper(0, 1000).envs.values())), "cpu")
    losses = [step().item() for _ in range(20)]
    assert np.mean(losses[-3:]) < losses[0] - 0.3


def test_the_benchmark_fits_with_the_library_that_it_is_given(tmp_path):
    """That one reports the truth, but for a reversed edge."""
    truth = simulate(rows=50)
    found = {
        "latents": truth.latents,
        "map_graph": truth.graph.T,
        "edge_probs": None,
        "target_probs": truth.targets,
    }
    (tmp_path / "found").write_bytes(pickle.dumps(SimpleNamespace(**found)))
    (tmp_path / "pyro_crl.py").write_text(
        "import pathlib, pickle\n"
        "def infer(envs, **_): return pickle.loads(pathlib.Path(__file__).with_name('found').read_bytes())"
    )
    result = run.measured(CASES["base"], truth, tmp_path, "cpu")
    assert (result["mcc"], result["shd"], result["right"]) == (pytest.approx(1), 1, False)


def test_the_benchmark_gives_ratios_of_medians():
    times = {"today": [1, 2, 9], "before": [5, 8, 9]}
    rows = [
        {"case": "a", "version": version, "seconds": each, "gigabytes": 1, "mcc": 1, "right": each < 9}
        for version, own in times.items()
        for each in own
    ]
    table = run.summary(rows).loc["a"]
    assert (table.seconds.ratio, table.right.today) == (4, pytest.approx(2 / 3))
