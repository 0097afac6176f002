"""What a regression that is shown the true latents makes of the columns: a ceiling for any method."""

import numpy as np
import torch
from torch import nn

from pyro_crl import Simulation, metrics

STEPS = 4000
WIDTH = 128


def supervised_mcc(truth: Simulation) -> float:
    """A perceptron is trained on four fifths of every environment, and scored on the other observational rows."""
    cut = len(truth.envs[0]) * 4 // 5
    x, z = (
        torch.tensor(np.stack(list(tables.values())), dtype=torch.float32)
        for tables in (truth.envs, truth.latents)
    )
    x, z = ((values - values.mean((0, 1))) / values.std((0, 1)) for values in (x, z))
    inputs, outputs = x[:, :cut].flatten(0, 1), z[:, :cut].flatten(0, 1)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = nn.Sequential(
            nn.Linear(x.shape[-1], WIDTH),
            nn.SiLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.SiLU(),
            nn.Linear(WIDTH, z.shape[-1]),
        )
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.005, STEPS)
        for _ in range(STEPS):
            batch = torch.randint(len(inputs), (256,))
            optimiser.zero_grad()
            (network(inputs[batch]) - outputs[batch]).square().mean().backward()
            optimiser.step()
            schedule.step()
    return metrics.mcc(network(x[0, cut:]).detach().numpy(), z[0, cut:].numpy())


def log_normalised(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(-1, keepdims=True)
    return np.log1p(counts / totals * np.median(totals))


def supervised_mcc_of_counts(truth: Simulation) -> float:
    """The better of a perceptron and of least squares, on log-normalised counts. Scored on a fifth of all rows."""
    x, z = (np.concatenate(list(tables.values())) for tables in (truth.envs, truth.latents))
    order = np.random.default_rng(0).permutation(len(x))
    x, z, cut = np.column_stack([log_normalised(x), np.ones(len(x))])[order], z[order], len(x) * 4 // 5
    linear = metrics.mcc(x[cut:] @ np.linalg.lstsq(x[:cut], z[:cut])[0], z[cut:])
    return max(linear, supervised_mcc(Simulation({0: x[:, :-1]}, {0: z}, truth.weights, truth.targets)))
