"""Bayesian causal representation learning from unknown interventions, on Pyro."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__all__ = [
    "Mechanism",
    "Model",
    "Noise",
    "Posterior",
    "Simulation",
    "infer",
    "load",
    "metrics",
    "plot",
    "simulate",
]

if _TYPE_CHECKING:
    from . import metrics, plot
    from ._infer import infer
    from ._model.mechanisms import Mechanism
    from ._model.own_noise import Noise
    from ._model.program import Model
    from ._result import Posterior, load
    from ._simulation.simulate import Simulation, simulate
else:  # torch takes seconds to import, and `pyro-crl --help` must not wait for it
    _HOMES = {
        "Mechanism": "._model.mechanisms",
        "Model": "._model.program",
        "Noise": "._model.own_noise",
        "Posterior": "._result",
        "Simulation": "._simulation.simulate",
        "infer": "._infer",
        "load": "._result",
        "simulate": "._simulation.simulate",
    }

    def __getattr__(name: str) -> object:
        if name in ("metrics", "plot"):
            return _import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
