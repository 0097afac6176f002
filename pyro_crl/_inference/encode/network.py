"""Reducing each row to a code by a network, which is trained on a half of the rows."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ..._environments.arrays import checked_images
from ..._environments.images import as_floats, batch_size, batches, resized, thumbnails
from ..._environments.knowledge import Knowledge
from ..._environments.names import where
from ..._environments.records import Columns, Environments
from ..._model.graphs import MAX_FULL
from ..._model.networks import SIDE, CodeMap, ImageNetwork
from ..._model.row_encoder import RowEncoder, copy_of, features_of
from ..effort import Effort
from ..rows import Rows
from ..training import Curve, Stage, announced
from .classifier import OWN_PACE, USERS_PACE, Classifier, Inputs, codes_of, train_classifier
from .directions import informative_directions

# Budgets: the steps of the search for codes and of their training, for so many rows. More rows get more.
SEARCH_STEPS, STEPS, USUAL_ROWS = 400, 650, 10_000
SPARE_CODES = 2  # in the search for codes. Without any, it can end with one code for two latents
# The weight of the loss for residuals that are not normal. In the search it is what keeps the spare codes idle.
NORMALITY, SEARCH_NORMALITY = 1.0, 10.0
ADAPTING_ROWS = 1000  # a budget: images on which the pixels are standardised


@dataclass(frozen=True)
class Encoded:
    """The environments with codes as their values, and a mask of the joined rows that the network has not seen."""

    data: Environments
    unseen: Tensor
    encoder: RowEncoder
    curves: list[Curve]


def encode_rows(
    data: Environments,
    knowledge: Knowledge,
    module: nn.Module | None,
    effort: Effort,
    device: torch.device,
    progress: bool,
) -> Encoded:
    """``module`` is the user's network, which is left as it is. Without one, the rows must be images.

    A network can learn its training rows by heart, and their codes then differ between any two environments. So only
    the other rows may count as evidence.
    """
    arrays, sizes = [x[:] for x in data.values], [len(x) for x in data.values]
    environment = torch.repeat_interleave(torch.tensor(sizes))
    unseen = torch.cat([torch.randperm(size) >= size // 2 for size in sizes])
    length = effort.length * max(1, sum(sizes) / USUAL_ROWS) ** 0.5
    stage = Stage("training the encoder", OWN_PACE["lr"], round(length * STEPS), 0, progress)
    with announced("reading the rows", stage):
        if module is None:
            arrays = [checked_images(x, where(name)) for name, x in zip(data.names, arrays, strict=True)]
            network, inputs = _for_images(arrays, device)
            trained, pace = network, OWN_PACE
        else:
            network = copy_of(module, device)
            (trained, inputs), pace = _for_module(network, arrays, device), USERS_PACE
    with torch.no_grad():
        width = trained.eval()(inputs(torch.arange(2))).shape[1]

    least = knowledge.n_latents or max(1, len(knowledge.names))
    most = knowledge.n_latents or min(MAX_FULL, width, knowledge.experiments * knowledge.max_targets)
    if width < least:
        raise ValueError(f"The encoder returns {width} features, which are fewer than the latents. Widen it.")
    code_map = CodeMap(width, most + SPARE_CODES, most + SPARE_CODES, jitters=module is not None)

    def codes_after(stage: Stage, normality: float, jittered: bool) -> Tensor:
        classifier, rows = (
            Classifier(trained, code_map, len(sizes)).to(device),
            torch.randperm(len(environment)),
        )
        train_classifier(classifier, inputs, environment, unseen, pace, normality, stage)
        return codes_of(classifier.train(jittered), inputs, rows).cpu()[rows.argsort()]

    # First find what tells the environments apart, with room to spare. The spare codes fill with the training noise,
    # so they are judged with it: without it they would be curved copies of the others. Then train those that are left.
    search = replace(stage, name="searching for codes", max_steps=round(length * SEARCH_STEPS))
    wide = codes_after(search, SEARCH_NORMALITY, True)
    code_map.projection = informative_directions(Rows(wide, environment, unseen), least, most)
    codes = codes_after(stage, NORMALITY, False)

    network.zero_grad()
    encoder = RowEncoder(
        network.cpu().eval(),
        code_map.cpu().eval(),
        None if module is None else type(module).__name__,
        arrays[0].shape[1:],
        data.columns.fitted,
        np.concatenate([thumbnails(x[:].mean(0, np.float64, keepdims=True)) for x in data.values]),
        int(unseen.sum()),
    )
    names = tuple(f"code {i + 1}" for i in range(codes.shape[1]))
    values = tuple(part.numpy() for part in codes.double().split(sizes))
    coded = replace(data, values=values, columns=Columns(names, names, data.columns.layer))
    return Encoded(coded, unseen, encoder, stage.curves)


def _for_images(arrays: list[np.ndarray], device: torch.device) -> tuple[nn.Module, Inputs]:
    """The library's network, and the images at its size."""
    small, done = torch.empty(sum(map(len, arrays)), arrays[0].shape[1], SIDE, SIDE), 0
    for batch in (batch for images in arrays for batch in batches(images)):
        small[done : (done := done + len(batch))] = resized(batch, SIDE, SIDE)
    network = ImageNetwork(small.shape[1])
    network.adapt(small[torch.randperm(len(small))[:ADAPTING_ROWS]])
    return network.to(device), lambda rows: small[rows].to(device)


@torch.no_grad()
def _for_module(
    network: nn.Module, arrays: list[np.ndarray], device: torch.device
) -> tuple[nn.Module, Inputs]:
    """What is left to train of a user's network, and what that reads. One pass checks its output on all rows.

    Every batch mixes the environments. Otherwise a network that rescales each batch would give their labels away.
    """
    places = np.array([(e, i) for e, x in enumerate(arrays) for i in range(len(x))])

    def inputs(rows: Tensor) -> Tensor:
        return as_floats(np.stack([arrays[e][i] for e, i in places[rows.numpy()]])).to(device)

    order = torch.randperm(len(places))
    features = (features_of(network, inputs(rows)) for rows in order.split(batch_size(arrays[0])))
    if any(p.requires_grad for p in network.parameters()):
        deque(features, maxlen=0)
        return network, inputs
    kept, place = torch.cat(list(features)), order.argsort()
    return nn.Identity(), lambda rows: kept[place[rows].to(device)]
