"""The recipe of Appendix D in von Kügelgen et al. (2023)."""

import math
import time
from collections.abc import Callable
from itertools import count

import numpy as np
import torch
from torch import nn

from pyro_crl._isolation import isolated

FITS = 4 * 3  # hypotheses and restarts
EPOCHS = 150
BATCH = 4096
WARM, TIMED = 3, 10.0  # steps that are not timed, and seconds that are


def seconds_a_step(step: Callable[[], object], device: str) -> float:
    for _ in range(WARM):
        step()
    wait = torch.get_device_module(device).synchronize
    wait()
    start, steps = time.perf_counter(), count(1)
    while time.perf_counter() - start < TIMED:
        step()
        done = next(steps)
    wait()
    return (time.perf_counter() - start) / done


def paper_step(envs: np.ndarray, device: str) -> Callable[[], torch.Tensor]:
    """One step of Adam on (3, rows, 2) values, under the edge 0 → 1 and aligned targets. It returns the loss."""
    with isolated(0):  # importing zuko turns torch's validation off
        import zuko

        flow = zuko.flows.NSF(2, transforms=12, hidden_features=[128] * 3, passes=2).to(device)
    x = torch.as_tensor((envs - envs.mean((0, 1))) / envs.std((0, 1)), dtype=torch.float32, device=device)
    targets = torch.tensor([[0, 0], [1, 0], [0, 1]], device=device)
    base = nn.Parameter(torch.zeros(2, 2, 2, device=device))  # usual or intervened, latent, mean or log-scale
    weight = nn.Parameter(torch.zeros((), device=device))
    optimiser = torch.optim.Adam([*flow.parameters(), base, weight], 5e-3)

    def step() -> torch.Tensor:
        environment, row = (torch.randint(size, (BATCH,), device=device) for size in x.shape[:2])
        z, log_det = flow.transform().call_and_ladj(x[environment, row])
        cut = targets[environment]
        mean, log_scale = base[cut, [0, 1]].unbind(-1)
        mean = mean + nn.functional.pad(weight * z[:, :1], (1, 0)) * (1 - cut)
        loss = ((((z - mean) / log_scale.exp()).square() / 2 + log_scale).sum(-1) - log_det).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def paper_seconds(envs: np.ndarray, device: str) -> float:
    """Extrapolated from a few seconds of steps, and without the recipe's validation passes."""
    steps = FITS * EPOCHS * math.ceil(envs[..., 0].size / BATCH)
    return steps * seconds_a_step(paper_step(envs, device), device)
