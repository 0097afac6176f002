"""From format 1 to format 2. Every tensor is kept, under its new name."""

import ast
import re

import torch
from torch import Tensor

from ..._inference.graphs.posterior import prior_links
from ..._model.priors import GraphPrior
from .contents import Header, Tensors

# Each old beginning of a name, and what takes its place. The first that matches counts.
_MIXING, _REDUCTION = "model._observation.mixing.", "model._observation.reduction."
RENAMED = {
    "model.graphs": "graphs.edges",
    "model._log_prior": "graphs.log_prior",
    "model.targets": "targets.candidates",
    "model._target_log_prior": "targets.log_prior",
    f"{_MIXING}flow_of": "graphs.flow",
    f"{_MIXING}heads": "graphs.head",
    f"{_MIXING}flow.whitening.matrix": "flow.whitening",
    f"{_MIXING}flow.affine.matrix": "flow.affine",
    f"{_MIXING}flow.": "flow.",
    f"{_REDUCTION}mean": "columns.mean",
    f"{_REDUCTION}scale": "columns.scale",
    f"{_REDUCTION}encoder.matrices.": "reduction.encoder.",
    f"{_REDUCTION}decoder.matrices.": "reduction.decoder.",
    f"{_REDUCTION}encoder.network.matrices.": "encoder.network.",
    f"{_REDUCTION}encoder.": "encoder.",
    f"{_REDUCTION}instruments.network.matrices.": "instruments.network.",
    f"{_REDUCTION}instruments.shared": "instruments.shared_noise",
    f"{_REDUCTION}instruments.floor": "instruments.least_noise",
    f"{_REDUCTION}instruments.": "instruments.",
    _REDUCTION: "reduction.",
    "": "",
}
MECHANISMS = {"scale_tril": "coefficients_scale_tril", "shape": "precision_shape", "rows": "intervened_rows"}


def upgrade(header: Header, old: Tensors) -> tuple[Header, Tensors]:
    chains = range(len(old["edges"]))
    new = {
        "graphs.log_probs": torch.stack([old[f"restart.{r}.graph_logits"] for r in chains]),
        "targets.log_probs": torch.stack([old[f"restart.{r}.target_logits"] for r in chains]),
        "prior_links": _prior_links(header),
    }
    for name, values in old.items():
        if found := re.fullmatch(r"restart\.(\d+)\._mechanisms\.(?:weights\.)?(.+)", name):
            stem = f"mechanisms.{found[1]}.{MECHANISMS.get(found[2], found[2])}"
            new[f"{stem}.values"] = values.flatten(0, 1)
            new[f"{stem}.index"] = torch.arange(values.shape[:2].numel()).view(values.shape[:2])
        elif not name.startswith("restart."):
            start = next(start for start in RENAMED if name.startswith(start))
            new[RENAMED[start] + name.removeprefix(start)] = values
    # No row escaped, so each is perturbed if its environment has a target.
    idle = (new["targets.log_probs"].exp().mean(0) * ~new["targets.candidates"].any(2)).sum(1)
    sizes = torch.tensor([len(new[f"latents.{e}"]) for e in range(len(idle))])
    new["perturbed"] = (
        (1 - idle).clamp(min=0).mul(new["targets.candidates"].any((1, 2))).repeat_interleave(sizes)
    )
    controls = [] if header["observational"] is None else [header["observational"]]
    added = {"controls": controls, "covariates": [], "interventions": "perfect", "own_noise": None}
    return header | added, new


def _prior_links(header: Header) -> Tensor:
    """Format 1 has the prior only as the text of ``edge_prior``. It is NaN if that is no literal."""
    names = header["latent_names"]
    text = re.sub(r"np\.\w+(?=\()", "", header["provenance"]["arguments"]["edge_prior"])
    try:
        given = ast.literal_eval(text)
        if isinstance(given, dict):
            given = {(names.index(cause), names.index(effect)): p for (cause, effect), p in given.items()}
    except (ValueError, SyntaxError):
        return torch.full((len(names), len(names)), torch.nan, dtype=torch.float64)
    return prior_links(GraphPrior.of(len(names), given))
