"""Two small parts of the library, each beside what SciPy or torch offers in its place."""

import time
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn.functional import pad

from pyro_crl import simulate
from pyro_crl._environments.knowledge import Knowledge
from pyro_crl._inference.initialise import reduce, targets
from pyro_crl._inference.layout import Layout
from pyro_crl._inference.moments import Moments
from pyro_crl._inference.rows import Rows
from pyro_crl._inference.training import Stage
from pyro_crl._isolation import isolated
from pyro_crl._model.perceptron import WIDTH
from pyro_crl._model.reduction import Autoencoder

from .cases import SEED

N, COLUMNS, STEPS = 5, 20, 1000
Loss = Callable[[Tensor, Tensor], Tensor]


def table() -> pd.DataFrame:
    """The result is the share of targets that are right, or the log of the held-out squared error."""
    rows = {}
    with isolated(0):
        rows["finding targets", "batched BFGS"] = _timed(_find_targets)
        with patch.object(targets, "minimise", _one_by_one):
            rows["finding targets", "SciPy's, one start at a time"] = _timed(_find_targets)
        rows["autoencoder", "Perceptron and SOAP"] = _timed(_own_autoencoder)
        for steps in (STEPS, 10 * STEPS):
            rows["autoencoder", f"nn.Sequential and Adam, {steps} steps"] = _timed(_torch_autoencoder, steps)
    return pd.DataFrame(rows, ["seconds", "result"]).T


def _timed(work: Callable[..., float], *arguments: int) -> tuple[float, float]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def _find_targets() -> float:
    truth = simulate(N, targets=np.eye(N + 1, N, -1), mixing="linear", seed=SEED)
    u = pad(torch.tensor(np.stack(list(truth.envs.values()))), (0, 1), value=1.0)
    layout = Layout.of(Knowledge(N, 1, (), {0: None}, tuple(range(N + 1)), None), N, 0, u.device)
    found = targets.find_targets(Moments((u.mT @ u)[None], u.new_zeros(1)), layout, 1.0)[0]
    return float((found.targets.numpy() == truth.targets).all(1).mean())


def _one_by_one(loss: Loss, start: Tensor, tolerance: float, steps: int) -> Tensor:
    def with_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(x, requires_grad=True)
        value = loss(point[None], torch.zeros(1)).sum()
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    options = {"maxiter": steps, "gtol": tolerance**0.5}
    ends = [minimize(with_gradient, x, jac=True, method="BFGS", options=options).x for x in start.numpy()]
    return torch.tensor(np.stack(ends))


def _curved_rows() -> Rows:
    rows = Rows.split([torch.tensor(x) for x in simulate(N, n_columns=COLUMNS, seed=SEED).envs.values()])
    return replace(rows, values=((rows.values - rows.values.mean(0)) / rows.values.std(0)).float())


def _from_principal_axes(rows: Rows) -> Autoencoder:
    autoencoder, (variances, axes) = Autoencoder(COLUMNS, N), torch.linalg.eigh(rows.values.T.cov())
    autoencoder.down.copy_(axes[:, -N:] / variances[-N:].sqrt())
    autoencoder.up.copy_((axes[:, -N:] * variances[-N:].sqrt()).T)
    return autoencoder


def _own_autoencoder() -> float:
    rows = _curved_rows()
    return reduce._train(_from_principal_axes(rows), rows, Stage("", 0.015, STEPS, 0, False, STEPS))


def _torch_autoencoder(steps: int) -> float:
    def network(*sizes: int) -> nn.Sequential:
        layers = [nn.Linear(a, b) for a, b in zip(sizes, sizes[1:], strict=False)]
        return nn.Sequential(*[each for layer in layers for each in (layer, nn.SiLU())][:-1])

    def log_error(x: Tensor) -> Tensor:
        return (autoencoder.decode(autoencoder.encode(x)) - x).square().mean().log()

    rows = _curved_rows()
    training, autoencoder = rows[~rows.held_out], _from_principal_axes(rows)
    autoencoder.add_module("encoder", network(COLUMNS, WIDTH, WIDTH, N))
    autoencoder.add_module("decoder", network(N, WIDTH, WIDTH, WIDTH, COLUMNS))
    optimiser = torch.optim.Adam(autoencoder.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        log_error(training.batch(reduce.BATCH // (N + 1))).backward()
        optimiser.step()
        schedule.step()
    return log_error(rows[rows.held_out].values).item()
