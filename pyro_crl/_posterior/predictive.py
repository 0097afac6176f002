"""New rows, and the density of held-out ones, for draws of the graph and the targets."""

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .._model.escapes import Escaping
from .record import Record


def predict(record: Record, x: Tensor, graphs: Tensor, targets: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """New rows like the (E, rows, d) ``x``, and its log-densities, for (chains, draws) graphs and their targets.

    Only the best chain's mixing is kept, so every chain takes that one, with mechanisms from its guide.
    """
    model, rows, log_densities = record.program.model, [], []
    for index, masks in zip(graphs[..., None, None], targets.bool()[..., None, :], strict=True):
        sites = record.program.guide._mechanisms.draw(index, model._acting(index), masks)
        for e, own in enumerate(x):
            here = {
                name: value[:, e, None] if name.startswith("intervened") else value
                for name, value in sites.items()
            }
            latents = model._latents(model._undrifted(here, e), model._acting(index), masks[:, e, None])
            law: TorchDistribution = latents.expand((len(index), 1, len(own)))
            perturbed = None
            if isinstance(law, Escaping):
                law = law.given(perturbed := torch.rand(law.batch_shape) >= law.log_odds.sigmoid())
            rows.append(
                model._observation.measure(law.sample(), index, e, perturbed, own)[
                    :, 0, :, : model._observation.n_columns
                ]
            )
            log_densities.append(model._observation.log_density(latents, index, own, e))
    drawn, scored = (
        torch.stack(parts).unflatten(0, (len(graphs), len(x))).transpose(1, 2).numpy()
        for parts in (rows, log_densities)
    )
    return drawn, scored
