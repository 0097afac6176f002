from itertools import pairwise

import numpy as np
import pytest
import torch

from pyro_crl import infer, simulate
from pyro_crl._inference.effort import EFFORTS, Effort
from pyro_crl._inference.encode import network
from pyro_crl._inference.initialise import bfgs
from pyro_crl._inference.optimiser import REFRESH, Soap


class Token(Effort):
    """Each stage ends a step after the optimiser has first turned to a new basis, as the stand-in is slow."""

    def stage(self, base, name, steps, pace, tolerance):
        return super().stage(base, name, (REFRESH + 2,) * 2, pace, tolerance)


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Token(2, 1, 2, 2, 1, 1.0))
    monkeypatch.setattr(bfgs, "range", lambda steps: range(min(steps, 2)), raising=False)
    return lambda envs, **given: infer(envs, effort="quick", progress=False, **given)


def test_the_stand_in_refuses_what_a_gpu_would(device):
    x = torch.arange(3.0, device="meta")
    assert (x + torch.tensor(1.0))[torch.tensor([2, 0])].tolist() == [3, 1]
    unrepeatable = lambda: x.median(0), lambda: x.cumsum(0)
    for mistake in (lambda: x + torch.ones(3), lambda: torch.ones(3)[x.long()], x.numpy, *unrepeatable):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


PAIRED = {"targets": np.eye(2, dtype=bool)[[0, 1, 0, 1]]}
CASES = {
    "square": ({}, {}),
    "curved": ({"n_columns": 5}, {"mechanisms": "linear", "max_targets": 2}),
    "noisy": ({"n_columns": 5, "measurement_noise": 0.3}, {"mechanisms": "linear", "noise": True}),
    "nonlinear": ({}, {"mechanisms": "flow", "targets": {1: "a", 2: "b"}, "edge_prior": {("a", "b"): 0.9}}),
    "paired": (PAIRED, {"mechanisms": "location_scale", "observational": None, "pairs": [(0, 2), (1, 3)]}),
    "counts": ({"n_columns": 30, "depth": 2000, "background": 1, "missing": 0.05, "mixing": "linear"}, {}),
    "escapes": ({"escape": 0.4, "intervened_means": 6, "mixing": "linear"}, {"interventions": "soft"}),
    "large": ({"n_latents": 6}, {"mechanisms": "linear"}),
    "large nonlinear": ({"n_latents": 6}, {"mechanisms": "location_scale"}),
    "many": ({}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_fit_stays_on_the_device_and_only_pyro_reads_from_it_in_a_step(
    case, token, device, monkeypatch, request
):
    if case == "many":
        request.getfixturevalue("two_are_many")
    step, marks = Soap.step, []

    def marked(optimiser, rate):
        step(optimiser, rate)
        marks.append((optimiser.steps, len(device.transfers)))

    monkeypatch.setattr(Soap, "step", marked)
    system, arguments = CASES[case]
    post = token(simulate(rows=100, **system).envs, **arguments)
    ours = {
        (number, place.partition(":")[0])
        for (_, start), (number, end) in pairwise(marks)
        for place in device.transfers[start:end]
        if number > 1 and place.startswith("pyro_crl")
    }
    assert ours == {
        (REFRESH + 1, "pyro_crl._inference.optimiser")
    }  # whose eigenvectors need the device's answer
    assert np.isfinite(post.edge_probs).all()
    assert all(type(x) is torch.Tensor and x.is_cpu for x in post.model.state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_network_is_trained_on_the_device_and_ends_on_the_cpu(frozen, token, device, monkeypatch):
    monkeypatch.setattr(network, "STEPS", 3)
    monkeypatch.setattr(network, "SEARCH_STEPS", 3)
    envs = simulate(rows=60, scene="balls", measurement_noise=0.05).envs
    post = token(envs, encoder=torch.nn.Flatten() if frozen else None, n_latents=2, mechanisms="linear")
    assert any(place.startswith("pyro_crl._inference.encode") for place in device.transfers)
    assert post.transform(envs[0], 0) == pytest.approx(post.latents[0], abs=1e-3)
