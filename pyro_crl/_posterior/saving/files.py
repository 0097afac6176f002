"""Writing and reading the file, whole or not at all."""

import hashlib
import json
import os
import uuid
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..._isolation import exclusive
from ..._model.mechanisms import Mechanism
from ..._model.own_noise import Noise
from ..._model.program import Model
from ..record import Record
from . import version_1, version_2, version_3
from .contents import from_contents, to_contents

UPGRADES = version_1.upgrade, version_2.upgrade, version_3.upgrade  # each takes a format to the next
VERSION = 4
KEY = "pyro_crl"


def write(record: Record, path: Path) -> None:
    header, tensors = to_contents(record)
    tensors = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    text = json.dumps({"version": VERSION} | header, default=str)
    write_atomically(path, safetensors.torch.save(tensors, {KEY: text, "sha256": _digest(text, tensors)}))


def read(
    path: Path,
    model: type[Model] | None,
    mechanisms: type[Mechanism] | None,
    noise: Noise | None,
    encoder: nn.Module | None,
) -> Record:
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
        for upgrade in UPGRADES[header["version"] - 1 :]:
            header, tensors = upgrade(header, tensors)
        return from_contents(header, tensors, model, mechanisms, noise, encoder)


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        values = tensors[name].numpy()
        digest.update(f"{name} {values.dtype} {list(values.shape)}".encode() + values.tobytes())
    return digest.hexdigest()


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
