"""A record as a header and named tensors, in the present format."""

from collections.abc import Hashable
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._environments.covariates import Covariate
from ..._environments.records import Columns
from ..._inference.program import MechanismDraws, Program, behind, variational
from ..._inference.request import Notes
from ..._inference.training import Curve
from ..._model import own_noise
from ..._model.curved import Curved
from ..._model.curves import Curves
from ..._model.custom import Custom, absent
from ..._model.drift import Drift
from ..._model.families import check_kind, family
from ..._model.flow import Flow, MarginalFlow
from ..._model.guide import Guide
from ..._model.interventions import INTERVENTIONS
from ..._model.mechanisms import Family, Kind, Mechanism, MechanismGuide, name_of
from ..._model.mixing import Mixing
from ..._model.neural import NOISES, Neural
from ..._model.noisy import Noisy, Variational
from ..._model.observation import FlowMixing, Observation, Reduced
from ..._model.own_noise import Noise, OwnVariational
from ..._model.pointwise import Pointwise
from ..._model.program import Model
from ..._model.reduction import Autoencoder, Reduction
from ..._model.screen import Readout, Screen
from ..._model.sites import FittedValues, Sites
from ..._model.subclasses import absent_model, check_class
from ..._model.surface import Surface
from ..diagnostics import Diagnostics
from ..provenance import Provenance
from ..record import Record
from . import encoders, names
from .indices import pack, unpack
from .names import from_file, to_file

REDUCTIONS: dict[type, str] = {
    Reduction: "linear",
    Autoencoder: "autoencoder",
    Variational: "noisy",
    Readout: "screen",
}

Header = dict[str, Any]
Tensors = dict[str, Tensor]


def to_contents(record: Record) -> tuple[Header, Tensors]:
    program = record.program
    observation, mechanisms = program.model._observation, program.model._mechanisms
    assert isinstance(observation, Reduced | Noisy | Screen)
    reduction = observation.reduction
    tensors = to_file(program.model.state_dict(), names.MODEL) | {
        "graphs.log_probs": torch.stack([guide.graph_logits for guide in program.chains]),
        "targets.log_probs": torch.stack([guide.target_logits for guide in program.chains]),
        "edges": program.edges,
        "signs": program.model._signs,
        "prior_links": program.prior_links,
        "perturbed": torch.from_numpy(np.concatenate(record.perturbed)),
        "order": torch.from_numpy(record.order),
        "loadings": torch.from_numpy(record.loadings),
        "held_out": torch.from_numpy(record.held_out),
    }
    tensors |= {} if record.effects is None else {"effects": torch.from_numpy(record.effects)}
    if program.draws:
        tensors |= to_file(program.draws.named, names.DRAWS)
        tensors |= {f"draws.sites.{name}": values for name, values in program.draws.sites.items()}
    fitted = program.model._fitted
    tensors |= {
        "environment_" * (name in fitted.own) + f"sites.{name}": x for name, x in fitted.all().items()
    }
    # Chains that share their mixing share their mechanisms too.
    for r, guide in enumerate(dict.fromkeys(chain._mechanisms for chain in program.chains)):
        for name, values in to_file(guide.state_dict(), _mechanism_names(mechanisms)).items():
            if not values.numel():
                continue
            distinct, index = values.flatten(0, 1).unique(dim=0, return_inverse=True)
            tensors[f"mechanisms.{r}.{name}.values"] = distinct
            tensors[f"mechanisms.{r}.{name}.index"] = index.view(values.shape[:2]).int()
    for e, (latents, rows) in enumerate(zip(record.latents, record.indices, strict=True)):
        tensors[f"latents.{e}"] = torch.from_numpy(latents)
        tensors[f"index.{e}"] = pack(rows)
    network, weights = encoders.to_contents(record.encoder)
    header = {
        "environments": record.environments,
        "observational": record.observational,
        "controls": record.controls,
        "groups": record.groups,
        "left_out": record.left_out,
        "encoder": network,
        "latent_names": record.latent_names,
        **to_file(vars(record.columns), names.COLUMNS),
        "covariates": [to_file(vars(covariate), names.COVARIATE) for covariate in record.columns.covariates],
        "index_names": [index.names for index in record.indices],
        "reduction": next(REDUCTIONS[kind] for kind in type(reduction).__mro__ if kind in REDUCTIONS),
        "own_noise": type(reduction.law).__name__ if isinstance(reduction, OwnVariational) else None,
        "model": None if type(program.model) is Model else type(program.model).__name__,
        "mechanisms": name_of(mechanisms.kind),
        "interventions": program.model._interventions.name,
        "own_weights": mechanisms.own if isinstance(mechanisms, Custom) else None,
        "notes": to_file(vars(record.notes), names.NOTES),
        "diagnostics": to_file(vars(record.diagnostics), names.DIAGNOSTICS),
        "reliabilities": record.reliabilities,
        "effort": record.effort,
        "seed": record.seed,
        "provenance": to_file(vars(record.provenance), names.PROVENANCE),
        "curves": [to_file(vars(curve), names.CURVE) for curve in record.curves],
    }
    return header, tensors | weights


def from_contents(
    header: Header,
    tensors: Tensors,
    model: type[Model] | None,
    mechanisms: type[Mechanism] | None,
    noise: Noise | None,
    encoder: nn.Module | None,
) -> Record:
    places = range(len(header["environments"]))
    latents = tuple(tensors[f"latents.{e}"].numpy() for e in places)
    return Record(
        program=_program(
            header,
            tensors,
            _class(header, model),
            _kind(header, tensors["edges"].shape[-1], mechanisms),
            _law(header, noise),
        ),
        notes=Notes(**from_file(header["notes"], names.NOTES)),
        diagnostics=Diagnostics(**from_file(header["diagnostics"], names.DIAGNOSTICS)),
        environments=_names(header["environments"]),
        observational=header["observational"],
        groups=tuple(header["groups"]),
        latent_names=_names(header["latent_names"]),
        columns=_columns(header),
        latents=latents,
        perturbed=tuple(part.numpy() for part in tensors["perturbed"].split([len(z) for z in latents])),
        indices=tuple(unpack(tensors[f"index.{e}"], _names(header["index_names"][e])) for e in places),
        order=tensors["order"].numpy(),
        loadings=tensors["loadings"].numpy(),
        reliabilities=header["reliabilities"],
        effort=header["effort"],
        seed=header["seed"],
        provenance=Provenance(**from_file(header["provenance"], names.PROVENANCE)),
        curves=[Curve(**from_file(curve, names.CURVE)) for curve in header["curves"]],
        held_out=tensors["held_out"].numpy(),
        controls=tuple(header["controls"]),
        effects=tensors["effects"].numpy() if "effects" in tensors else None,
        left_out=_names(header["left_out"]),
        encoder=encoders.from_contents(
            network := header["encoder"], _names(network["columns"] if network else []), tensors, encoder
        ),
    )


def _columns(header: Header) -> Columns:
    def plain(values: Header, table: dict[str, str]) -> dict[str, Any]:
        return {name: _names([value])[0] for name, value in from_file(values, table).items()}

    covariates = tuple(Covariate(**plain(each, names.COVARIATE)) for each in header["covariates"])
    return replace(Columns(**plain(header, names.COLUMNS)), covariates=covariates)


def _class(header: Header, given: type[Model] | None) -> type[Model]:
    name = header["model"]
    if given is None:
        return Model if name is None else absent_model(name)
    check_class(given)
    if name is None and given is not Model:
        raise ValueError("This fit has the library's own model. Leave out model=.")
    if name not in (None, given.__name__):
        raise ValueError(f"This fit has a model of a class {name}. Pass that class.")
    return given


def _kind(header: Header, n: int, given: type[Mechanism] | None) -> Kind:
    name, own = header["mechanisms"], header["own_weights"]
    if given is None:
        return name if own is None else absent(name, own)
    if own is None:
        raise ValueError(f"This fit has the library's {name!r} mechanisms. Leave out mechanisms=.")
    check_kind(given)
    shapes = Custom(given, n).own if isinstance(given, type) else None
    if name_of(given) != name or shapes != {key: tuple(shape) for key, shape in own.items()}:
        raise ValueError(
            f"This fit has mechanisms of a class {name}, with the weights {own}. Pass that class."
        )
    return given


def _law(header: Header, given: Noise | None) -> Noise | None:
    name = header["own_noise"]
    if given is None:
        return None if name is None else own_noise.absent(name)
    if name is None:
        raise ValueError("This fit has no law of the readings of your own. Leave out noise=.")
    if type(given).__name__ != name or not isinstance(given, Noise):
        raise ValueError(f"This fit has noise of a class {name}. Pass an instance of it, as for infer().")
    return given


def _program(header: Header, tensors: Tensors, cls: type[Model], kind: Kind, law: Noise | None) -> Program:
    graphs, targets = tensors["graphs.edges"], tensors["targets.candidates"]
    fitted = FittedValues(_under("sites.", tensors), _under("environment_sites.", tensors))
    n, observation = graphs.shape[-1], _observation(header, tensors, law, fitted)
    model = cls(n, graphs=graphs.numpy(), targets=targets.numpy(), mixing=observation)
    model._mechanisms = _family(kind, n, tensors)
    model._drift = Drift(targets[:, 0]) if "drift" in fitted.own else None
    model._interventions = INTERVENTIONS[header["interventions"]]
    model._escapes, model._fitted, model._signs = "escapes" in fitted.own, fitted, tensors["signs"]
    observation.covariate_effects = tensors.get("covariates.effects")
    model.double().load_state_dict(from_file(tensors, names.MODEL))

    chains: list[Guide] = []
    for r, logits in enumerate(zip(tensors["graphs.log_probs"], tensors["targets.log_probs"], strict=True)):
        own = any(name.startswith(f"mechanisms.{r}.") for name in tensors)
        chains.append(
            Guide(
                model,
                _mechanisms(model, tensors, f"mechanisms.{r}.") if r == 0 or own else chains[0]._mechanisms,
            )
        )
        chains[r].graph_logits, chains[r].target_logits = logits
    draws = from_file(tensors, names.DRAWS)
    kept = MechanismDraws(**draws, sites=_under("draws.sites.", tensors)) if draws else None
    return Program.of(model, tuple(chains), tensors["edges"], tensors["prior_links"], kept)


def _under(prefix: str, tensors: Tensors) -> Sites:
    return {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}


def _family(kind: Kind, n: int, tensors: Tensors) -> Family:
    if "terms.role" in tensors:
        return Curved(kind, Curves(*(tensors[f"terms.{field.name}"] for field in fields(Curves))))
    return Neural(kind, n, NOISES[kind]()) if kind in NOISES else family(kind, n)


def _observation(header: Header, tensors: Tensors, law: Noise | None, fitted: FittedValues) -> Observation:
    environments, _, n = tensors["targets.candidates"].shape
    (kind,) = (kind for kind, name in REDUCTIONS.items() if name == header["reduction"])
    d = len(header["fitted_columns"])
    reduction: Readout | Variational | Reduction
    if kind is Readout:
        counts, state = header["typical_total"] is not None, from_file(tensors, names.MODEL)
        own, surface = (
            {name.rpartition(".")[2]: x for name, x in state.items() if name.rpartition(".")[0] == module}
            for module in ("_observation.reduction", "_observation.reduction.surface")
        )
        reduction = Readout(counts, counts and header["size_column"] is None, Surface(**surface), **own)
    elif kind is Autoencoder:
        reduction = Autoencoder(d, n, sum(name.startswith("reduction.encoder.") for name in tensors) - 1)
    elif kind is Variational:
        reduction = variational(
            environments,
            d,
            n,
            law,
            tensors.get("instruments.limits"),
            tensors.get("instruments.limit_effects"),
        )
    else:
        reduction = Reduction(d, n)
    if not n:
        return behind(reduction, Observation(0))
    copies, blocks = tensors["flow.affine"].shape[:2]
    flow = (Flow if "flow.whitening" in tensors else MarginalFlow)(copies, n, blocks)
    mixing: Observation
    if "graphs.flow" in tensors:
        mixing = FlowMixing(flow, tensors["graphs.flow"])
    else:
        layer = "sites.unmixing", "residual.frequencies", "residual.scales", "offsets.movable"
        first, frequencies, scales, movable = (tensors[name] for name in layer)
        mixing = Mixing(flow, first, frequencies, scales, movable, fitted)
    return behind(reduction.requires_grad_(False), mixing)


def _mechanisms(model: Model, tensors: Tensors, prefix: str) -> MechanismGuide:
    state = {
        attribute: tensors[f"{prefix}{name}.values"][tensors[f"{prefix}{name}.index"]]
        for name, attribute in _mechanism_names(model._mechanisms).items()
        if f"{prefix}{name}.values" in tensors
    }
    guide = model._mechanisms.guide(len(model.graphs), len(model.targets)).double()
    guide.load_state_dict(state, strict=False)  # what has no values is not in the file
    return guide


def _mechanism_names(family: Family) -> dict[str, str]:
    return names.of_sites(list(family.shapes)) if isinstance(family, Pointwise) else names.LINEAR


def _names(items: list[Any]) -> tuple[Hashable, ...]:
    """Undo JSON's turning of tuples into lists."""
    return tuple(_names(item) if isinstance(item, list) else item for item in items)
