"""What it takes to repeat a fit."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import torch

PACKAGES = ("pyro-crl", "pyro-ppl", "torch", "numpy", "scipy", "pandas")


@dataclass(frozen=True)
class Provenance:
    arguments: dict[str, str]  # of ``infer``, as Python source
    software: dict[str, str]

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        written = {name: x.__name__ if isinstance(x, type) else repr(x) for name, x in arguments.items()}
        machine = {"Python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
        threads = {"torch's threads": str(torch.get_num_threads())}
        return cls(written, {name: version(name) for name in PACKAGES} | machine | threads)
