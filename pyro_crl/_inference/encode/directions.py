"""Which directions of the codes tell the environments apart, and how many are needed."""

import torch
from torch import Tensor
from torch.linalg import cholesky, eigh, solve_triangular

from ..rows import Rows
from .classifier import ROW_LIMIT


def informative_directions(codes: Rows, least: int, most: int) -> Tensor:
    """A (room, n) projection on as many directions as classify held-out rows best, from ``least`` to ``most``.

    The training rows put the directions in order, by how much the environments' means and covariances differ along
    them. They also give each environment's Gaussian. Along a spare direction those differ by chance, or
    are the wrong shape, so it makes the held-out rows' classification worse.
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
    n = 1 + int(torch.stack([score.clamp(min=-ROW_LIMIT).mean(1) for score in scores]).mean(0).argmax())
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
