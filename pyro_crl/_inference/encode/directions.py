"""Which directions of the codes tell the environments apart, and how many are needed."""

import torch
from torch import Tensor, nn
from torch.linalg import cholesky, eigh, solve_triangular
from torch.nn.functional import cross_entropy

from ..rows import Rows
from .classifier import ROW_LIMIT, balanced

STEPS, BATCH, RATE = 300, 512, 0.08  # budgets of the training of the projections
LEAST_GAIN = 0.005  # a tolerance, in nats a row, within which fewer directions are preferred


def informative_directions(codes: Rows, least: int, most: int) -> Tensor:
    """A (room, n) projection on as many directions as classify held-out rows best, from ``least`` to ``most``.

    Each number of directions is judged by the sum of two classifiers' losses. One is trained, and so finds the last
    direction that matters, but it also gains from giving two opposite doses of one latent a direction each. The other
    takes each environment's mean and covariance, and loses by such a direction, along which the rows are not normal.
    """
    trained, unseen = codes[~codes.held_out], codes[codes.held_out]
    means, covariances = _moments(trained)
    directions = _ranked(means, covariances)
    projections = _Projections(directions, most, len(means))
    optimiser = torch.optim.Adam(projections.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, total_steps=STEPS)
    for rows in balanced(codes.environment, ~codes.held_out, STEPS * BATCH).view(STEPS, BATCH):
        optimiser.zero_grad()
        cross_entropy(projections(codes.values[rows]), codes.environment[rows].expand(most, -1)).backward()
        optimiser.step()
        schedule.step()

    first, losses = directions[:, :most], torch.zeros(most)
    roots = cholesky(first.T @ covariances @ first)
    with torch.no_grad():
        for e, rows in enumerate(unseen.by_environment(unseen.values.T)):
            for x in rows.T.split(BATCH):
                for log_densities in (projections(x), _nested(x @ first, means @ first, roots)):
                    losses -= log_densities.log_softmax(1)[:, e].clamp(min=-ROW_LIMIT).sum(1) / rows.shape[1]
        n = max(least, 1 + int((losses <= losses.min() + LEAST_GAIN * len(means)).nonzero()[0]))
        chosen = directions @ projections.turns[n - 1, :, :n]
        return chosen @ cholesky((codes.values @ chosen).T.cov().reshape(n, n)).inverse().T


class _Projections(nn.Module):
    """For each k up to ``most``, a projection on k directions, and each environment's Gaussian along them."""

    def __init__(self, directions: Tensor, most: int, environments: int) -> None:
        super().__init__()
        self.directions, self.used = directions, torch.ones(most, most).tril()[:, None, None]
        self.turns = nn.Parameter(torch.eye(len(directions), most).repeat(most, 1, 1))
        self.means = nn.Parameter(torch.zeros(most, environments, 1, most))
        self.roots = nn.Parameter(torch.zeros(most, environments, most, most))  # with the log of the diagonal

    def forward(self, x: Tensor) -> Tensor:
        """(most, E, rows) log-densities."""
        logs = self.roots.diagonal(dim1=2, dim2=3)
        centred = (x @ self.directions @ self.turns)[:, None] - self.means
        residuals = centred @ (self.roots.triu(1) + logs.exp().diag_embed())
        return ((logs[:, :, None] - residuals.square() / 2) * self.used).sum(-1)


def _moments(codes: Rows) -> tuple[Tensor, Tensor]:
    """Each environment's mean and covariance. The latter is shrunk to the identity by a row for each direction."""
    parts, room = codes.by_environment(codes.values.T), codes.values.shape[1]
    covariances = [(x.shape[1] * x.cov() + room * torch.eye(room)) / (x.shape[1] + room) for x in parts]
    return torch.stack([x.mean(1) for x in parts]), torch.stack(covariances)


def _ranked(means: Tensor, covariances: Tensor) -> Tensor:
    """Whitened directions as columns, by how much the environments' means and covariances differ along them."""
    centred = means - means.mean(0)
    whiten = cholesky(covariances.mean(0) + centred.T @ centred / len(means)).inverse().T
    shifts, spreads = centred @ whiten, whiten.T @ (covariances - covariances.mean(0)) @ whiten
    return whiten @ eigh(shifts.T @ shifts + (spreads @ spreads).sum(0) / 2).eigenvectors.flip(1)


def _nested(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    """(m, E, rows): the log-densities of the first 1, 2, … of the (rows, m) values, under these Gaussians.

    With triangular roots, the first k residuals are those of the marginal law of the first k values.
    """
    residuals = solve_triangular(roots, x.T - means[..., None], upper=False)
    terms = -residuals.square() / 2 - roots.diagonal(dim1=1, dim2=2).log()[..., None]
    return terms.cumsum(1).transpose(0, 1)
