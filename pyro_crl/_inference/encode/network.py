"""Reducing each row to a code by a network, which is trained on a half of the rows."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ..._environments.arrays import checked_images
from ..._environments.images import as_floats, batches, resized, thumbnails
from ..._environments.knowledge import Knowledge
from ..._environments.names import where
from ..._environments.records import Columns, Environments
from ..._model.graphs import MAX_FULL
from ..._model.networks import SIDE, CodeMap, ImageNetwork
from ..._model.row_encoder import RowEncoder, features_of
from ..effort import Effort
from ..rows import Rows
from ..training import Curve, Stage, announced
from .classifier import RATE, USERS_RATE, Classifier, Inputs, codes_of, train_classifier
from .directions import informative_directions

STEPS, USUAL_ROWS = 500, 10_000  # a budget: the steps of each training for so many rows. More rows get more
SPARE_CODES = 2  # in the search for codes. Without any, it can end with one code for two latents
# The weight of the loss for residuals that are not normal. In the search it is what keeps the spare codes idle.
NORMALITY, SEARCH_NORMALITY = 3.0, 10.0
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
    steps = round(effort.length * STEPS * max(1, sum(sizes) / USUAL_ROWS) ** 0.5)
    stage = Stage("training the encoder", RATE, steps, 0, progress)
    with announced("reading the rows", stage):
        if module is None:
            arrays = [checked_images(x, where(name)) for name, x in zip(data.names, arrays, strict=True)]
            network, inputs = _for_images(arrays, device)
            trained, rate = network, RATE
        else:
            network = copy.deepcopy(module).to(device, torch.float32).eval()
            (trained, inputs), rate = _for_module(network, data, device), USERS_RATE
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
        train_classifier(classifier, inputs, environment, unseen, rate, normality, stage)
        return codes_of(classifier.train(jittered), inputs, rows).cpu().double()[rows.argsort()]

    # First find what tells the environments apart, with room to spare. The spare codes fill with the training noise,
    # so they are judged with it: without it they would be curved copies of the others. Then train those that are left.
    wide = codes_after(stage.named("searching for codes"), SEARCH_NORMALITY, True)
    code_map.projection = informative_directions(Rows(wide, environment, unseen), least, most).float()
    codes = codes_after(stage, NORMALITY, False)

    encoder = RowEncoder(
        network.cpu().eval().requires_grad_(False),
        code_map.cpu().eval().requires_grad_(False),
        None if module is None else type(module).__name__,
        arrays[0].shape[1:],
        data.columns.fitted,
        np.concatenate([thumbnails(x[:].mean(0, np.float64, keepdims=True)) for x in data.values]),
        int(unseen.sum()),
    )
    names = tuple(f"code {i + 1}" for i in range(codes.shape[1]))
    values = tuple(part.numpy() for part in codes.split(sizes))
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
def _for_module(network: nn.Module, data: Environments, device: torch.device) -> tuple[nn.Module, Inputs]:
    """What is left to train of a user's network, and what that reads. One pass checks its output on all rows."""
    arrays = [x[:] for x in data.values]
    features = (
        features_of(network, batch.to(device), where(name))
        for name, x in zip(data.names, arrays, strict=True)
        for batch in batches(x)
    )
    if not any(p.requires_grad for p in network.parameters()):
        kept = torch.cat(list(features))
        return nn.Identity(), lambda rows: kept[rows.to(device)]
    for _ in features:
        pass
    places = np.array([(e, i) for e, x in enumerate(arrays) for i in range(len(x))])
    return network, lambda rows: as_floats(np.stack([arrays[e][i] for e, i in places[rows.numpy()]])).to(
        device
    )
