"""Posterior draws for ArviZ."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from .._inference.graphs.posterior import DRAWS, positions
from .._inference.program import MechanismDraws
from .._model.families import FAMILIES
from .._model.guide import Guide
from .doubt import Doubt
from .predictive import predict
from .record import Record

# Budgets. ArviZ takes all groups to have the same draws, and each predictive row needs a pass through the mixing.
OBSERVED_ROWS, PREDICTED_VALUES, LEAST_DRAWS = 120, 1 << 26, 50
BY_EDGE, BY_TARGET = ["cause", "effect"], ["environment", "latent"]

Draws = dict[str, tuple[list[str], Tensor]]  # each variable's dimensions after the draw's, and its values


def to_arviz(record: Record) -> Any:
    """The chains need no further alignment: all name, sign and scale the latents by one rule."""
    import arviz  # slow to import, and needed here alone

    chains = [_chain(record, chain) for chain in range(len(record.program.chains))]
    environments, d = len(record.held_out), len(record.columns.fitted)
    rows = min(OBSERVED_ROWS, PREDICTED_VALUES // (len(chains) * DRAWS * d))
    observed = record.held_out[:, : max(2, rows // environments)].astype(float)
    count = max(LEAST_DRAWS, PREDICTED_VALUES // (len(chains) * observed.size))
    groups = {
        "posterior": {name: np.stack([chain[name][1][:count] for chain in chains]) for name in chains[0]}
    }
    dims = {name: dims for name, (dims, _) in chains[0].items()} | {"x": ["environment", "row", "column"]}
    coords = dict.fromkeys(("cause", "effect", "latent"), _labels(record.latent_names))
    coords |= {"environment": _labels(record.environments), "column": _labels(record.columns.fitted)}

    graphs, targets = (torch.from_numpy(groups["posterior"][name]) for name in ("graph", "targets"))
    predicted, log_densities = predict(record, torch.from_numpy(observed), graphs.clamp(min=0), targets)
    for name, values in groups["posterior"].items():
        shown = (slice(record.n if dim in (*BY_EDGE, "latent") else None) for dim in dims[name])
        groups["posterior"][name] = values[:, :, *shown]
    groups["posterior"]["graph"] = np.where(graphs < 0, -1, record.graphs[2][graphs.numpy()])
    groups |= {"observed_data": {"x": observed[..., :d]}, "posterior_predictive": {"x": predicted}}
    data = _from_dict(arviz, groups, coords, dims)
    # The same variable has no columns here.
    likelihood = _from_dict(arviz, {"log_likelihood": {"x": log_densities}}, coords, {"x": dims["x"][:2]})
    data["log_likelihood"] = likelihood["log_likelihood"]
    return data


def _from_dict(arviz: Any, groups: dict[str, Any], coords: dict[str, Any], dims: dict[str, Any]) -> Any:
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims)
    return arviz.from_dict(groups, coords=coords, dims=dims)


def _chain(record: Record, chain: int) -> Draws:
    model, guide, kept = record.program.model, record.program.chains[chain], record.program.draws
    choice = Categorical(logits=guide.target_logits).sample((DRAWS,))[:, list(record.groups)]
    targets = model.targets[torch.arange(len(model.targets)), choice]
    own = kept and MechanismDraws.combined([kept], lambda each: each[0][chain])
    graph = (
        positions(own.edges, model.graphs) if own else Categorical(logits=guide.graph_logits).sample((DRAWS,))
    )
    draws: Draws = {
        "graph": ([], graph),
        "edges": (BY_EDGE, (own.edges if own else model.graphs[graph]).long()),
        "targets": (BY_TARGET, targets.long()),
    }
    if not record.latent_names:
        return draws
    for name, values in own.sites.items() if own else ():
        draws[name] = [f"{name}_dim_{k}" for k in range(values.dim() - 1)], values.double()
    if own and model._mechanisms.kind in FAMILIES:
        return draws | _kept(record, own, targets)
    return draws | (_linear(record, guide, graph, targets) if model._mechanisms.kind == "linear" else {})


def _kept(record: Record, draws: MechanismDraws, targets: Tensor) -> Draws:
    """A target that is not the most probable one takes its law from the guide."""
    model, first = record.program.model, torch.zeros(len(targets), 1, 1, dtype=torch.long)
    sites = record.program.guide._mechanisms.draw(first, model._acting(first), targets[:, :, None])
    means, scales = sites["intervened_mean"][:, :, 0], sites["intervened_precision"][:, :, 0].rsqrt()
    means[:, model.targets[:, 0]] = draws.intervened_mean.to(means)
    scales[:, model.targets[:, 0]] = draws.intervened_scale.to(scales)
    return {
        "weights": (BY_EDGE, draws.weights.double()),
        "intercept": (["latent"], draws.intercept.double()),
        "noise_scale": (["latent"], draws.noise_scale.double()),
        "intervened_mean": (BY_TARGET, means.where(targets, 0)),
        "intervened_scale": (BY_TARGET, scales.where(targets, 0)),
    }


def _linear(record: Record, guide: Guide, graph: Tensor, targets: Tensor) -> Draws:
    model, places = record.program.model, graph.argsort(stable=True).argsort()
    parts = [
        doubt.sites(targets[graph == doubt.fitted.index, :, None])
        for doubt in Doubt.each(record, guide, graph.unique().tolist())
    ]
    site = {name: torch.cat([part[name] for part in parts])[places, :, 0] for name in parts[0]}
    return {
        "weights": (BY_EDGE, site["coefficients"][:, 0, :, :-1].mT.where(model.graphs[graph], 0)),
        "intercept": (["latent"], site["coefficients"][:, 0, :, -1]),
        "noise_scale": (["latent"], site["precision"][:, 0].rsqrt()),
        "intervened_mean": (BY_TARGET, site["intervened_mean"].where(targets, 0)),
        "intervened_scale": (BY_TARGET, site["intervened_precision"].rsqrt().where(targets, 0)),
    }


def _labels(names: Sequence[Hashable]) -> list[Hashable]:
    """Coordinates must be of one simple type."""
    return (
        list(names) if {type(name) for name in names} in ({int}, {float}) else [str(name) for name in names]
    )
