import numpy as np
import pytest

from models import paper
from models.speed import baseline, sampler
from pyro_crl import simulate


def test_the_baseline_learns(monkeypatch):
    monkeypatch.setattr(baseline, "BATCH", 256)
    step = baseline.paper_step(np.stack(list(paper.system(0, 1000).envs.values())), "cpu")
    losses = [step().item() for _ in range(20)]
    assert np.mean(losses[-3:]) < losses[0] - 0.3


def test_the_sampler_tells_stages_and_kinds_of_work_apart(hasty):
    with sampler.sampling() as profile:
        hasty(simulate(rows=100).envs, mechanisms="linear")
    assert set(profile.stages) == {"between stages", "warming up", "SVI"}
    assert {"networks", "Pyro", "optimiser", "search"} <= set(profile.kinds)
    assert sum(profile.kinds.values()) == pytest.approx(sum(profile.stages.values()))
    assert 0 < profile.steps["warming up"] <= 24
