"""From format 3 to format 4, which holds the fitted values of the model's sites as the model has them."""

import torch
from torch.nn.functional import pad

from .contents import Header, Tensors

# As format 3 had them: the scales of the drift and of the offsets, and the mean and scale of two priors on log-odds.
DRIFT_SCALES, OFFSET_SCALES = (0.01, 0.025, 0.05, 0.12, 0.3), (0.0, 0.03, 0.15)
OUTLIERS, ESCAPES = (-6.0, 2.0), (-1.0, 1.4)
MOST_CONFOUNDED = 20  # latents, up to which format 4 has hidden common causes


def upgrade(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    """Format 3 had one copy of each of these, in units of its prior."""
    tensors, n = dict(tensors), tensors["graphs.edges"].shape[-1]
    tensors["signs"] = torch.ones(n, dtype=torch.float64)
    if "escapes" in tensors:
        tensors["environment_sites.escapes"] = ESCAPES[0] + ESCAPES[1] * tensors.pop("escapes")[0]
    if "drift.scale" in tensors:
        (weights,), scale, offset_scale = (
            tensors.pop(name) for name in ("residual.weights", "drift.scale", "offsets.scale")
        )
        factors, lower = tensors.pop("drift.factors"), torch.ones(n, n, dtype=torch.bool).tril()
        each = scale * factors
        entries = torch.cat([each[:, None].hypot(each).tril(-1) + each.diag(), each[:, None]], 1)
        tensors |= {
            "sites.unmixing": weights[:, : n + 1],
            "sites.residual": weights[:, n + 1 :],
            "sites.offset_scale": (torch.tensor(OFFSET_SCALES) - offset_scale).abs().argmin(),
            "sites.outliers": OUTLIERS[0] + OUTLIERS[1] * tensors.pop("outliers")[0, 0, 0],
            "sites.drift_scale": (torch.tensor(DRIFT_SCALES) - scale).abs().argmin(),
            "sites.drift_precision": factors**-2,
            "sites.tails": tensors.pop("tails")[0, 0],
            "environment_sites.offsets": (
                offset_scale * tensors.pop("offsets.standard")[0] * tensors["offsets.movable"][:, None]
            )[:, None],
            "environment_sites.drift": (tensors.pop("drift.standard")[0] * entries)[
                :, None, pad(lower, (0, 1), value=True)
            ],
        }
        if 1 < n <= MOST_CONFOUNDED:
            tensors["sites.confounding"] = factors.new_zeros(n * (n - 1) // 2)
    return header | {"model": None}, tensors
