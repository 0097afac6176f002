"""The saved form of a posterior: one safetensors file. ``docs/format.md`` describes it.

The fields of the records in its header, and the attributes of the modules among its tensors, are part of the format.
"""

import hashlib
import io
import json
import os
import uuid
import warnings
from collections.abc import Hashable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._environments.records import Columns
from .._inference.program import Program, behind
from .._inference.request import Notes
from .._inference.training import Curve
from .._isolation import exclusive
from .._model.custom import Custom, absent
from .._model.families import check_kind
from .._model.flow import Flow
from .._model.mechanisms import Kind, Mechanism, name_of
from .._model.noisy import Noisy, Variational
from .._model.observation import FlowMixing, Reduced
from .._model.program import Guide, Model
from .._model.reduction import Autoencoder, Reduction
from .diagnostics import Diagnostics
from .provenance import Provenance
from .record import Record

VERSION = 1
KEY = "pyro_crl"
REDUCTIONS: dict[type, str] = {Reduction: "linear", Autoencoder: "autoencoder", Variational: "noisy"}


def write(record: Record, path: Path) -> None:
    program = record.program
    observation, mechanisms = program.model._observation, program.model._mechanisms
    assert isinstance(observation, Reduced | Noisy)
    tensors = {"edges": program.edges, "order": torch.from_numpy(record.order)}
    tensors |= {"loadings": torch.from_numpy(record.loadings), "held_out": torch.from_numpy(record.held_out)}
    tensors |= program.model.state_dict(prefix="model.")
    for r, guide in enumerate(program.restarts):
        tensors |= guide.state_dict(prefix=f"restart.{r}.")
    for e, (latents, index) in enumerate(zip(record.latents, record.indices, strict=True)):
        tensors[f"latents.{e}"] = torch.from_numpy(latents)
        tensors[f"index.{e}"] = _pack(index)
    header = {
        "version": VERSION,
        "environments": record.environments,
        "observational": record.observational,
        "groups": record.groups,
        "latent_names": record.latent_names,
        "fitted_columns": record.columns.fitted,
        "given_columns": record.columns.given,
        "index_names": [index.names for index in record.indices],
        "reduction": REDUCTIONS[type(observation.reduction)],
        "flows": observation.mixing.flow.copies,
        "mechanisms": name_of(mechanisms.kind),
        "own_weights": mechanisms.own if isinstance(mechanisms, Custom) else None,
        "notes": asdict(record.notes),
        "diagnostics": asdict(record.diagnostics),
        "reliabilities": record.reliabilities,
        "effort": record.effort,
        "seed": record.seed,
        "provenance": asdict(record.provenance),
        "curves": [asdict(curve) for curve in record.curves],
    }
    tensors = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    text = json.dumps(header, default=str)
    write_atomically(path, safetensors.torch.save(tensors, {KEY: text, "sha256": _digest(text, tensors)}))


def read(path: Path, mechanisms: type[Mechanism] | None) -> Record:
    if path.is_dir():
        raise IsADirectoryError(
            f"{str(path)!r} is a folder. Pass the file in it, such as posterior.safetensors."
        )
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}. Pass the path that was given to save().")
    damaged = f"{str(path)!r} is not a saved posterior, or is damaged. Pass a whole file written by save()."
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            header = json.loads(metadata[KEY])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(damaged) from error
    if header.get("version", 0) > VERSION:
        raise ValueError(
            f"{str(path)!r} has format version {header['version']}, and this release reads up to {VERSION}. "
            "Upgrade pyro-crl."
        )
    if metadata.get("sha256") != _digest(metadata[KEY], tensors):
        raise ValueError(damaged)

    with exclusive(0):  # new modules draw random weights, which the saved ones replace
        program = _rebuild(header, tensors, _kind(header, mechanisms))
    places = range(len(header["environments"]))
    return Record(
        program=program,
        notes=Notes(**header["notes"]),
        diagnostics=Diagnostics(**header["diagnostics"]),
        environments=_names(header["environments"]),
        observational=header["observational"],
        groups=tuple(header["groups"]),
        latent_names=_names(header["latent_names"]),
        columns=Columns(_names(header["fitted_columns"]), _names(header["given_columns"])),
        latents=tuple(tensors[f"latents.{e}"].numpy() for e in places),
        indices=tuple(_unpack(tensors[f"index.{e}"], _names(header["index_names"][e])) for e in places),
        order=tensors["order"].numpy(),
        loadings=tensors["loadings"].numpy(),
        reliabilities=header["reliabilities"],
        effort=header["effort"],
        seed=header["seed"],
        provenance=Provenance(**header["provenance"]),
        curves=[Curve(**curve) for curve in header["curves"]],
        held_out=tensors["held_out"].numpy(),
    )


def _kind(header: dict[str, Any], given: type[Mechanism] | None) -> Kind:
    name, own = header["mechanisms"], header["own_weights"]
    if given is None:
        return name if own is None else absent(name, own)
    if own is None:
        raise ValueError(f"This fit has the library's {name!r} mechanisms. Leave out mechanisms=.")
    check_kind(given)
    shapes = Custom(given, len(header["latent_names"])).own if isinstance(given, type) else None
    if name_of(given) != name or shapes != {key: tuple(shape) for key, shape in own.items()}:
        raise ValueError(
            f"This fit has mechanisms of a class {name}, with the weights {own}. Pass that class."
        )
    return given


def _rebuild(header: dict[str, Any], tensors: dict[str, Tensor], mechanisms: Kind) -> Program:
    def under(prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)
        }

    graphs, targets = tensors["model.graphs"], tensors["model.targets"]
    count, n, _ = graphs.shape
    (kind,) = (kind for kind, name in REDUCTIONS.items() if name == header["reduction"])
    d = len(header["fitted_columns"])
    reduction = Variational(len(targets), d, n) if kind is Variational else kind(d, n)
    mixing = FlowMixing(Flow(header["flows"], n), torch.arange(count))
    model = Model(
        n,
        graphs=graphs.numpy(),
        targets=targets.numpy(),
        mechanisms=mechanisms,
        mixing=behind(reduction.requires_grad_(False), mixing),
    ).double()
    model.load_state_dict(under("model."))
    restarts = tuple(
        Guide(model, model._mechanisms.guide(count, len(targets))).double() for _ in tensors["edges"]
    )
    for r, restart in enumerate(restarts):
        restart.load_state_dict(under(f"restart.{r}."))
    return Program.of(model, restarts, tensors["edges"])


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        values = tensors[name].numpy()
        digest.update(f"{name} {values.dtype} {list(values.shape)}".encode() + values.tobytes())
    return digest.hexdigest()


def _names(items: list[Any]) -> tuple[Hashable, ...]:
    """Undo JSON's turning of tuples into lists."""
    return tuple(_names(item) if isinstance(item, list) else item for item in items)


def _pack(index: pd.Index) -> Tensor:
    """A row index as the bytes of a Parquet table, with a column for each level."""
    levels = {str(i): _storable(index.get_level_values(i)) for i in range(index.nlevels)}
    return torch.from_numpy(np.frombuffer(pd.DataFrame(levels).to_parquet(), np.uint8).copy())


def _storable(level: pd.Index) -> pd.Index:
    """Labels that Parquet would refuse or alter become text."""
    kinds = level.categories if isinstance(level, pd.CategoricalIndex) else level
    if kinds.inferred_type == "string" or not (kinds.dtype == object or kinds.inferred_type == "interval"):
        return level
    warnings.warn(f"Row labels such as {level[0]!r} are saved as text.", stacklevel=2)
    return pd.Index([str(label) for label in level])


def _unpack(data: Tensor, names: tuple[Hashable, ...]) -> pd.Index:
    table = pd.read_parquet(io.BytesIO(data.numpy().tobytes()))
    return table.set_index(list(table.columns)).index.set_names(list(names))


def write_atomically(path: Path, content: bytes) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(path.parent)!r}. Create it, or save elsewhere.")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
