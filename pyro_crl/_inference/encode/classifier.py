"""Training a network to tell the environments apart, each of them as a Gaussian in the codes."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..._model.networks import CodeMap
from ..training import Curve, Stage, counted

BATCH = 128  # rows a step; a budget
CHECKED_ROWS = 1000  # held-out rows on which the training is followed; a budget
# AdamW's peak learning rate and weight decay, for the library's own layers and for a user's. Those may be pretrained.
OWN_PACE, USERS_PACE = {"lr": 0.03, "weight_decay": 1.0}, {"lr": 0.002, "weight_decay": 0.0}
ROW_LIMIT = (
    10.0  # a tolerance: the most nats that a held-out row can cost, so that a few wild ones decide nothing
)
DIRECTIONS, FREQUENCIES = 32, (0.7, 1.4, 2.1)  # budgets: where the residuals are compared with normal ones
# A tolerance, in nats a row. Within it of the lowest held-out loss, a later state of the network is preferred.
OVERFIT = 0.02

Inputs = Callable[
    [Tensor], Tensor
]  # from the places of some rows among all, to what the network reads of them


class Classifier(nn.Module):
    """The probability of each environment given a row, if all are equally likely beforehand.

    The code c of a row from environment e is taken to have standard normal residuals (c − mean_e) root_e. The codes
    that classify best then keep what the experiments change, and drop what they leave alone.
    """

    def __init__(self, network: nn.Module, code_map: CodeMap, environments: int) -> None:
        super().__init__()
        self.network, self.code_map, n = network, code_map, code_map.projection.shape[1]
        self.mean = nn.Parameter(torch.zeros(environments, 1, n))
        self.root = nn.Parameter(torch.eye(n).repeat(environments, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.code_map(self.network(x).float())

    def train(self, mode: bool = True) -> Self:
        """The frozen parts of the network stay in evaluation mode, and so keep their statistics."""
        super().train(mode)
        for part in self.network.modules():
            if (parameters := list(part.parameters())) and not any(p.requires_grad for p in parameters):
                part.eval()
        return self

    def losses(self, codes: Tensor, environment: Tensor) -> tuple[Tensor, Tensor]:
        """The cross-entropy of each row's environment, and how far from normal the rows' residuals are.

        The labels alone hardly constrain a code where only one environment has rows. The second loss keeps it
        straight there: it is the error of the residuals' characteristic function, in random directions.
        """
        residuals = (codes - self.mean) @ self.root
        log_densities = torch.linalg.slogdet(self.root)[1][:, None] - residuals.square().sum(-1) / 2
        own = environment, torch.arange(len(codes), device=codes.device)
        frequencies = torch.tensor(FREQUENCIES, device=codes.device)[:, None, None]
        directions = normalize(torch.randn(codes.shape[1], DIRECTIONS, device=codes.device), dim=0)
        angles = frequencies * (residuals[own] @ directions)
        real, imaginary = angles.cos().mean(1) - (-(frequencies[:, 0] ** 2) / 2).exp(), angles.sin().mean(1)
        return -log_densities.log_softmax(0)[own], (real.square() + imaginary.square()).mean()


def train_classifier(
    classifier: Classifier,
    inputs: Inputs,
    environment: Tensor,
    held_out: Tensor,
    pace: dict[str, float],
    normality: float,
    stage: Stage,
) -> None:
    """Train on the rows that are not ``held_out``, and go back to the last state that the others bear out.

    ``pace`` is that of the network, and ``normality`` the weight of the second loss. ``environment`` and ``held_out``
    are on the CPU.
    """
    device, steps = classifier.mean.device, stage.max_steps
    batches = balanced(environment, ~held_out, steps * BATCH).view(steps, BATCH)
    checked = balanced(environment, held_out, CHECKED_ROWS)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in classifier.network.parameters() if p.requires_grad], **pace},
        {"params": list(classifier.code_map.parameters()), **OWN_PACE},
        {"params": [classifier.mean, classifier.root], **OWN_PACE, "weight_decay": 0.0},
    ]
    peaks, optimiser = [group["lr"] for group in groups], torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, peaks, total_steps=steps)
    curve, kept = Curve(stage.name, [], []), None
    with counted(stage.name, steps, "step", stage) as bar:
        for step, rows in enumerate(batches, 1):
            confusion, misshape = classifier.losses(
                classifier.train()(inputs(rows)), environment[rows].to(device)
            )
            optimiser.zero_grad()
            (confusion.mean() + normality * misshape).backward()
            optimiser.step()
            schedule.step()
            bar.update()
            if step % stage.check_every and step < steps:
                continue
            codes = codes_of(classifier.eval(), inputs, checked)
            losses = classifier.losses(codes, environment[checked].to(device))[0]
            if math.isnan(loss := losses.clamp(max=ROW_LIMIT).mean().item()):
                raise RuntimeError(
                    "The encoder's training diverged. Rescale the rows in its first layer, or freeze its parameters "
                    "with requires_grad_(False)."
                )
            curve.steps.append(step)
            curve.losses.append(loss)
            if loss < min(curve.losses) + OVERFIT:
                kept = copy.deepcopy(classifier.state_dict())
    assert kept is not None
    classifier.load_state_dict(kept)
    stage.curves.append(curve)


@torch.no_grad()
def codes_of(classifier: Classifier, inputs: Inputs, rows: Tensor) -> Tensor:
    return torch.cat([classifier(inputs(some)) for some in rows.tensor_split(1 + len(rows) // BATCH)])


def balanced(environment: Tensor, among: Tensor, count: int) -> Tensor:
    """The places of so many rows, drawn with replacement and from each environment with the same chance."""
    weights = among / environment[among].bincount()[environment]
    return torch.multinomial(weights, count, replacement=True)
