import os
import subprocess
import sys

import pytest
import torch

from pyro_crl import infer, metrics, simulate

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

CASES = {
    "square": ({}, {}),
    "curved": ({"n_latents": 3, "n_columns": 10}, {}),
    "noisy": ({"n_columns": 10, "measurement_noise": 0.2}, {}),
    "nonlinear": ({"mechanisms": "location_scale"}, {"mechanisms": "location_scale"}),
    "counts": ({"n_columns": 100, "depth": 2000, "background": 1, "escape": 0.3, "mixing": "linear"}, {}),
    "large": ({"n_latents": 6}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_finds_what_the_cpu_does(case):
    system, arguments = CASES[case]
    envs, state = simulate(rows=3000, seed=1, **system).envs, torch.cuda.get_rng_state()
    arguments = {"mechanisms": "linear", "effort": "quick", "progress": False} | arguments
    on_cpu, on_gpu = (infer(envs, device=device, **arguments) for device in ("cpu", "cuda"))
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert on_gpu.target_probs == pytest.approx(on_cpu.target_probs, abs=0.05)
    assert on_gpu.edge_probs == pytest.approx(
        on_cpu.edge_probs, abs=0.4
    )  # the devices draw different numbers
    assert metrics.mcc(on_gpu.latents, on_cpu.latents) > 0.95


def test_deterministic_algorithms_repeat_a_fit(hasty, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    envs = simulate(rows=200).envs
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (hasty(envs, device="cuda").latents[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert (first == second).all()


def test_a_fit_on_a_gpu_loads_where_there_is_none(hasty, tmp_path):
    post, path = hasty(simulate(rows=200).envs, device="cuda"), tmp_path / "fit"
    post.save(path)
    program = "import sys, pyro_crl; print(pyro_crl.load(sys.argv[1]))"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert (
        subprocess.check_output([sys.executable, "-c", program, path], env=hidden, text=True) == f"{post}\n"
    )
