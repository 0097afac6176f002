"""Reading a Pyro model through its trace: the priors of its sites, and the density of its rows."""

from typing import Any, cast

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, LogNormal, Normal, biject_to
from torch.distributions.constraints import Constraint

from .._model.program import Model
from .._model.scale_mixtures import entries_of
from .._model.sites import Sites

Site = dict[str, Any]  # a node of a Pyro trace
DRAWS = 401  # a budget: those that give the median and the quartiles of a prior without moments


def prior_sites(model: Model, values: Sites) -> dict[str, Site]:
    """The sites above the rows, at these values. Any other site takes the centre of its prior."""
    like = model._signs
    values = {name: value.to(like) if value.is_floating_point() else value for name, value in values.items()}
    with pyro.poutine.trace() as tracer, _Centred(values), model._parameters_drawn():
        return _samples(tracer.trace)


def row_sites(model: Model, values: Sites, x: Tensor) -> dict[str, Site]:
    """The sites in the rows' plate. ``values`` has all others, and the places of the environments of ``x``."""
    trace = pyro.poutine.trace(pyro.condition(model, values)).get_trace(x)
    return {name: site for name, site in _samples(trace).items() if in_plate(site, "rows")}


def log_density(sites: dict[str, Site]) -> Tensor:
    """Of each row, from the sites in their plate."""
    first, *rest = (site["fn"].log_prob(site["value"]) for site in sites.values())
    return sum(rest, first)


def in_plate(site: Site, name: str) -> bool:
    return any(frame.name == name for frame in site["cond_indep_stack"])


def single(values: Sites) -> Sites:
    """In the precision of the model."""
    return {name: value.float() if value.is_floating_point() else value for name, value in values.items()}


def normal_of(law: Distribution) -> tuple[Tensor, Tensor]:
    """The mean and the scale of a normal that is much like a law of single entries, once moved to the real line."""
    if isinstance(law, Normal | LogNormal):
        return law.loc, law.scale
    transform = biject_to(law.support)
    try:
        mean, spread = law.mean, law.stddev
    except NotImplementedError:
        mean = spread = torch.tensor(torch.nan)
    if (mean + spread).isfinite().all():
        centre = transform.inv(mean)
        return centre, spread / transform.log_abs_det_jacobian(centre, mean).exp()
    with torch.random.fork_rng():  # the same law must always give the same normal
        torch.manual_seed(0)
        draws = transform.inv(law.sample(torch.Size([DRAWS]))).sort(0).values
    return draws[DRAWS // 2], (draws[3 * DRAWS // 4] - draws[DRAWS // 4]) / 1.349


class _Centred(Messenger):
    def __init__(self, values: Sites) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"] or site_is_subsample(msg):
            return
        name, law = msg["name"], entries_of(msg["fn"])
        if name in self.values:
            msg["value"] = self.values[name]
        elif law.has_enumerate_support:
            options = law.enumerate_support(expand=False)
            msg["value"] = options.flatten()[law.log_prob(options).argmax(0)].expand(msg["fn"].shape())
        elif law.event_shape or cast(Constraint, law.support).is_discrete:
            raise ValueError(
                f"The site {name!r} follows a {type(law).__name__}, which infer can't fit. Give a site independent "
                "continuous entries, with to_event, and compute what you need from those."
            )
        else:
            msg["value"] = biject_to(law.support)(normal_of(law)[0]).expand(msg["fn"].shape())


def _samples(trace: pyro.poutine.Trace) -> dict[str, Site]:
    nodes = trace.nodes.items()
    return {
        name: dict(site) for name, site in nodes if site["type"] == "sample" and not site_is_subsample(site)
    }
