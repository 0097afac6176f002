import signal
import sys
from collections import Counter
from importlib.util import find_spec

import numpy as np
import pytest

from models import paper
from models.speed import baseline, sampler
from pyro_crl import simulate


@pytest.mark.skipif(not find_spec("zuko"), reason="needs zuko")
def test_the_baseline_learns(monkeypatch):
    monkeypatch.setattr(baseline, "BATCH", 256)
    step = baseline.paper_step(np.stack(list(paper.system(0, 1000).envs.values())), "cpu")
    losses = [step().item() for _ in range(20)]
    assert np.mean(losses[-3:]) < losses[0] - 0.3


def test_the_sampler_tells_stages_and_kinds_of_work_apart(hasty, monkeypatch):
    """It looks at each function's 1st, 2nd, 4th, … call, and not by the clock, which can miss short work."""
    monkeypatch.setattr(sampler, "INTERVAL", 0)
    calls = Counter()

    def ring(frame, *_):
        calls[frame.f_code] += 1
        if calls[frame.f_code].bit_count() == 1:
            signal.raise_signal(signal.SIGALRM)

    envs, former = simulate(rows=100).envs, sys.gettrace()
    with sampler.sampling() as profile:
        sys.settrace(ring)
        try:
            hasty(envs, mechanisms="linear")
        finally:
            sys.settrace(former)
    assert set(profile.stages) - {"warming up with offsets"} == {"between stages", "warming up", "SVI"}
    assert {"networks", "Pyro", "optimiser", "search"} <= set(profile.kinds)
    assert sum(profile.kinds.values()) == pytest.approx(sum(profile.stages.values()))
    assert 0 < profile.steps["warming up"] <= 24
