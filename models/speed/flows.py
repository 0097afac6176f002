"""Flows with nothing around them: what a step of SVI would cost if all else were free."""

import shutil
import time
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import pandas as pd
import torch
from torch import Tensor

from pyro_crl._inference.svi import BATCH
from pyro_crl._isolation import isolated
from pyro_crl._model.flow import BLOCKS, Flow

from .baseline import seconds_a_step

SIZES = {"bivariate": (9, 2), "mlp_mixing": (18, 5)}  # the copies and the latents in their SVI
Pass = Callable[[Tensor], tuple[Tensor, Tensor]]


def table(device: str) -> pd.DataFrame:
    rows = {}
    for name, (copies, n) in SIZES.items():
        flow, x = Flow(copies, n).to(device), torch.randn(n, BATCH, device=device)
        rows[name, "batched"] = _timed(flow, x, device)
        rows[name, "zuko, one by one"] = _timed(_separate(copies, n, device), x, device)
        if name == "mlp_mixing" and shutil.which("c++"):
            with patch.object(torch.compiler.config, "force_disable_caches", True):
                rows[name, "batched and compiled"] = _timed(torch.compile(flow), x, device)
    return pd.DataFrame(rows, ["first pass, s", "passes a second"]).T


def _timed(flow: Pass, x: Tensor, device: str) -> tuple[float, float]:
    step, start = partial(_step, flow, x), time.perf_counter()
    step()
    return time.perf_counter() - start, 1 / seconds_a_step(step, device)


def _step(flow: Pass, x: Tensor) -> None:
    y, log_det = flow(x)
    (y.square().sum() / 2 - log_det.sum()).backward()


def _separate(copies: int, n: int, device: str) -> Pass:
    """Spline flows with as many blocks as the library's, and networks as wide."""
    with isolated(0):  # importing zuko turns torch's validation off
        import zuko

        flows = [
            zuko.flows.NSF(n, transforms=BLOCKS, hidden_features=[8 * n]).to(device) for _ in range(copies)
        ]

    def each(x: Tensor) -> tuple[Tensor, Tensor]:
        y, log_det = zip(*(flow.transform().call_and_ladj(x.T) for flow in flows), strict=True)
        return torch.stack(y), torch.stack(log_det)

    return each
