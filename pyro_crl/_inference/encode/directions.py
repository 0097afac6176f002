"""Which directions of the codes tell the environments apart, and how many are needed."""

import torch
from torch import Tensor
from torch.linalg import cholesky, eigh, solve_triangular

from ..rows import Rows

# Nats by which one row may favour a set of directions, so that a few wild rows can't decide.
ROW_LIMIT = 5.0


def informative_directions(codes: Rows, least: int, most: int) -> Tensor:
    """A (room, n) projection on the fewest directions that classify held-out rows within a standard error of best.

    The training rows put the directions in order, by how much the environments' means and covariances differ along
    them. They also give each environment's Gaussian. The held-out rows only judge.
    """
    trained, unseen = codes[~codes.held_out], codes[codes.held_out]
    means, covariances = _moments(trained)
    centred = means - means.mean(0)
    whiten = cholesky(covariances.mean(0) + centred.T @ centred / len(means)).inverse().T
    shifts, spreads = centred @ whiten, whiten.T @ (covariances - covariances.mean(0)) @ whiten
    differences = shifts.T @ shifts + (spreads @ spreads).sum(0) / 2
    directions = whiten @ eigh(differences).eigenvectors.flip(1)[:, :most]

    roots, parts = cholesky(directions.T @ covariances @ directions), unseen.by_environment(unseen.values.T)
    scores = [_log_probabilities(directions.T @ x, means @ directions, roots)[e] for e, x in enumerate(parts)]
    best = int(torch.stack([score.clamp(min=-2 * ROW_LIMIT).mean(1) for score in scores]).mean(0).argmax())
    gains = [(score[best] - score).clamp(-ROW_LIMIT, ROW_LIMIT) for score in scores]
    gain = torch.stack([each.mean(1) for each in gains]).sum(0)
    error = torch.stack([each.var(1) / each.shape[1] for each in gains]).sum(0).sqrt()
    n = 1 + int((gain <= error).nonzero()[0])
    return directions[:, : max(n, least)]


def _moments(codes: Rows) -> tuple[Tensor, Tensor]:
    """Each environment's mean and covariance. The latter is shrunk to the identity by a row for each direction."""
    parts, room = codes.by_environment(codes.values.T), codes.values.shape[1]
    prior = room * torch.eye(room).to(codes.values)
    covariances = [(x.shape[1] * x.cov().reshape(room, room) + prior) / (x.shape[1] + room) for x in parts]
    return torch.stack([x.mean(1) for x in parts]), torch.stack(covariances)


def _log_probabilities(x: Tensor, means: Tensor, roots: Tensor) -> Tensor:
    """(E, m, rows): that of each environment, given the first 1, 2, … of the (m, rows) values.

    With triangular roots, the first k residuals are those of the marginal law of the first k values.
    """
    residuals = solve_triangular(roots, x - means[..., None], upper=False)
    terms = -residuals.square() / 2 - roots.diagonal(dim1=1, dim2=2).log()[..., None]
    return terms.cumsum(1).log_softmax(0)
