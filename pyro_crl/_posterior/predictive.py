"""New rows, and the density of held-out ones, for draws of the graph and the targets."""

import numpy as np
import torch
from torch import Tensor

from .record import Record


def predict(record: Record, x: Tensor, graphs: Tensor, targets: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """New rows like the (E, rows, d) ``x``, and its log-densities, for (chains, draws) graphs and their targets.

    Only the best restart's mixing is kept, so every chain takes that one, with mechanisms from its guide.
    """
    model, rows, log_densities = record.program.model, [], []
    for index, masks in zip(graphs[..., None, None], targets.bool()[..., None, :], strict=True):
        sites = record.program.guide._mechanisms.draw(index, model.graphs[index], masks)
        for e, own in enumerate(x):
            here = {
                name: value[:, e, None] if name.startswith("intervened") else value
                for name, value in sites.items()
            }
            latents = model._undrifted(
                model._mechanisms.latents(here, model.graphs[index], masks[:, e, None])
            )
            z = latents.expand((len(index), 1, len(own))).sample()
            rows.append(model._observation.measure(z, index, e)[:, 0])
            log_densities.append(model._observation.log_density(latents, index, own, e))
    drawn, scored = (
        torch.stack(parts).unflatten(0, (len(graphs), len(x))).transpose(1, 2).numpy()
        for parts in (rows, log_densities)
    )
    return drawn, scored
