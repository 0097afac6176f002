"""Which kind of mechanism the held-out rows call for.

A flow that was trained towards Gaussians hides most of what is not linear. So networks on its latents give only
a hint, which is cheap. A kind that is hinted at is then put on trial: a short run of SVI, beside a linear one.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..._model import conjugate
from ..._model.families import NOISES
from ..._model.mechanisms import Kind, MechanismGuide, name_of
from ..effort import Stages
from ..rows import Rows
from ..training import ROW_LIMIT, Stage
from .evidence import flow_error
from .field import unmix
from .hypotheses import Hypotheses
from .networks import Networks
from .openings import openings
from .refine import refine
from .start import Start

HINT = 0.0025  # nats a row
ERROR_MENDED = 0.1  # the share of a flow's error that networks may gain as well, by acting as one more layer
HINT_ERRORS = 2.0  # standard errors
# Few, as needless networks cost time, while linear mechanisms that misfit give false edges.
TRIAL_ERRORS = 1.0
ORDERS = 2  # in each trial


@dataclass(frozen=True)
class Choice:
    family: Kind
    start: Start
    gain: float | None  # over linear mechanisms, in nats a held-out row; None if the kind was given


def choose(asked: Kind | Literal["auto"], start: Start, rows: Rows, stages: Stages) -> Choice:
    """The simplest kind that no other clearly beats, and the targets that suit it.

    The targets in ``start`` assume linear mechanisms. Others can make two latents' experiments look alike, so
    if a latent is left without one, targets that cover it go on trial too.
    """
    entries = [(each, openings(each.first(), rows, ORDERS)) for each in (start, start.covering()) if each]
    families = _hinted(*entries[-1], rows, stages.networks) if asked == "auto" else [asked]
    chosen = Choice("linear", start, 0.0) if asked == "auto" else Choice(asked, start, None)
    if not families or (asked != "auto" and len(entries) == 1):
        return chosen

    first = best = _trial(chosen.family, *entries[0], rows, stages.trial)
    error = flow_error(start.temperature, int(start.kept.sum()))
    for family in families:
        for entry in entries[asked != "auto" :]:
            densities = _trial(family, *entry, rows, stages.trial)
            if _is_clear(densities - best, ERROR_MENDED * error * (family != chosen.family), TRIAL_ERRORS):
                gain = _clipped(densities - first).mean().item() if asked == "auto" else None
                chosen, best = Choice(family, entry[0], gain), densities
    return chosen


def _hinted(start: Start, found: Hypotheses, rows: Rows, stage: Stage) -> list[Kind]:
    """The kinds that beat all simpler ones for some latent, under the best order and with the flow held fixed."""
    latents = unmix(start.flow.select(found.flow_of[0, :1]), found.heads[0, :1], rows)[0]
    own, held_out = rows.environment.new_zeros(1), latents[latents.held_out]
    hinted: list[Kind] = []
    margin = HINT + ERROR_MENDED * flow_error(rows.temperature - 1, len(rows.values))
    for family in NOISES:
        networks = Networks.linear(family, latents, own, found.graphs[:1], start.layout.targets)
        if not hinted:
            best = torch.cat(list(networks.terms(held_out, own)), -1)
        terms = torch.cat(list(networks.fit(latents, own, stage).terms(held_out, own)), -1)
        if _is_clear(terms - best, margin, HINT_ERRORS):
            hinted, best = [*hinted, family], terms
    return hinted


def _trial(family: Kind, start: Start, found: Hypotheses, rows: Rows, stage: Stage) -> Tensor:
    """Each held-out row's log-density, under the order that SVI fits best."""
    flow, heads, targets = start.flow.select(found.flow_of[0]), found.heads[0], start.layout.targets
    mechanisms: MechanismGuide
    if family == "linear":
        scatter = start.moments[found.flow_of[0]].after(heads).scatter
        mechanisms = conjugate.posterior(scatter, found.graphs, targets)
    else:
        own = torch.arange(len(heads), device=heads.device)
        mechanisms = Networks.linear(family, unmix(flow, heads, rows)[0], own, found.graphs, targets).guide
    named = stage.named(f"trying {name_of(family)} mechanisms")
    _, densities = refine(
        flow, heads, found.graphs, family, mechanisms, rows[start.kept], start.layout, 1, named
    )
    return densities[_clipped(densities - densities[0]).mean(1).argmax()]


def _is_clear(gains: Tensor, margin: float, errors: float) -> bool:
    """Whether any of the (..., rows) gains in log-density exceeds the margin by so many standard errors."""
    gains = _clipped(gains)
    return bool((gains.mean(-1) - errors * gains.std(-1) / gains.shape[-1] ** 0.5 > margin).any())


def _clipped(gains: Tensor) -> Tensor:
    return gains.clamp(-ROW_LIMIT, ROW_LIMIT)
