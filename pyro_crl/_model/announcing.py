"""Showing a module's parameters to Pyro's SVI, without the global parameter store."""

import pyro.distributions as dist
from pyro.poutine.runtime import effectful
from torch import Tensor, nn


@effectful(type="param")
def _param(_: str, parameter: nn.Parameter, constraint: dist.constraints.Constraint) -> Tensor:
    value = parameter.view_as(parameter)
    value.unconstrained = lambda: parameter  # type: ignore[attr-defined]  # where SVI looks for the leaf
    return value


def announce(prefix: str, module: nn.Module) -> None:
    """Show a module's parameters to Pyro's handlers, as ``pyro.module`` does, without the global store."""
    for name, parameter in module.named_parameters(prefix):
        if parameter.requires_grad:
            _param(name, parameter, constraint=dist.constraints.real, name=name)
