"""Methods that are shown the truth: regressions on the true latents, and a clustering that is cut at its best."""

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment
from torch import nn

from pyro_crl import Simulation, metrics

from ..systems.screens import CONTROLS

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


def placed_by_clustering(truth: Simulation) -> float:
    """By average linkage of the shifts' correlations, cut where the truth says is best.

    A guide that is alone in its cluster has no target, and nor has one in a cluster that is matched to no latent.
    """
    x, n = log_normalised(np.stack(list(truth.envs.values()))), len(truth.graph)
    batches = np.stack(list(truth.batches.values()))
    for batch in np.unique(batches):
        x[batches == batch] -= x[batches == batch].mean(0)
    controls = x[:CONTROLS].reshape(-1, x.shape[-1])
    shifts = (x[CONTROLS:].mean(1) - controls.mean(0)) / controls.std(0).clip(min=1e-6)
    tree, targets, best = linkage(shifts, "average", "correlation"), truth.targets[CONTROLS:], 0.0
    for count in range(n, len(shifts)):
        members = fcluster(tree, count, "maxclust")[:, None] == np.arange(1, count + 1)
        members &= members.sum(0) > 1
        gains = (targets.astype(int) - ~targets.any(1, keepdims=True)).T @ members
        found = members[:, linear_sum_assignment(gains, maximize=True)[1]]
        best = max(best, float((found == targets).all(1).mean()))
    return best
