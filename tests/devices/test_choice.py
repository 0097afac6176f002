import pytest
import torch

from pyro_crl import simulate
from pyro_crl._isolation import isolated


@pytest.fixture
def old_gpu(monkeypatch):
    """One that torch counts, and has no kernels for."""
    ones = torch.ones

    def without_kernels(*shape, **options):
        if torch.device(options.get("device") or "cpu").type == "cuda":
            raise RuntimeError(
                "CUDA error: no kernel image is available for execution on the device\nSearch for"
            )
        return ones(*shape, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", without_kernels)


def test_a_gpu_without_kernels_gives_way_to_the_cpu_unless_it_was_asked_for(old_gpu, hasty):
    envs = simulate(rows=100).envs
    with pytest.warns(UserWarning, match="no kernel image.*runs on the CPU"):
        assert hasty(envs)._record.provenance.arguments["device"] == "'cpu'"
    with pytest.raises(ValueError, match='no kernel image.*device="cpu"'):
        hasty(envs, device="cuda")


def test_the_callers_rounding_of_products_does_not_reach_a_fit():
    torch.set_float32_matmul_precision("high")
    try:
        with isolated(0):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
