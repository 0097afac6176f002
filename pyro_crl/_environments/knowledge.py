"""What the user knows beforehand: the number of latents, some targets or pairs, some edges."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from numbers import Integral, Real
from typing import Any

from .records import Environments
from .tables import listing, plain_name


@dataclass(frozen=True)
class Knowledge:
    """The checked arguments. Environments and latents are positions, and the named latents come first.

    Attributes:
        targets: the latent of each environment whose target is known, or None for no intervention.
        groups: for each environment, the first that is known to share its target; perhaps itself.
    """

    n_latents: int | None
    max_targets: int
    names: tuple[Hashable, ...]
    targets: dict[int, int | None]
    groups: tuple[int, ...]
    edge_prior: float | dict[tuple[int, int], float] | None

    @property
    def experiments(self) -> int:
        """How many latents are targeted, if no two environments share one unless they are known to."""
        return len(set(self.groups)) - list(self.targets.values()).count(None)


def read_knowledge(
    data: Environments,
    n_latents: Any,
    max_targets: Any,
    targets: Any,
    pairs: Any,
    edge_prior: Any,
) -> Knowledge:
    if n_latents is not None and (not isinstance(n_latents, Integral) or int(n_latents) < 1):
        raise ValueError(f"n_latents={n_latents!r} can't be used. Pass a whole number from 1 up, or None.")
    if not isinstance(max_targets, Integral) or max_targets not in (1, 2):
        raise ValueError(f"max_targets={max_targets!r} is not supported. Pass 1 or 2.")
    given = _targets({} if targets is None else targets, data)
    groups = _groups(_pairs(() if pairs is None else pairs, data, given), given, data)
    named = {groups[e]: name for e, name in given.items()}
    given = {e: named[group] for e, group in enumerate(groups) if group in named}
    names = tuple(dict.fromkeys(name for name in given.values() if name is not None))
    if n_latents is not None and len(names) > int(n_latents):
        raise ValueError(
            f"targets names {len(names)} latents ({listing(names)}), but n_latents={n_latents}. "
            "Raise n_latents, or leave it out."
        )
    places = {e: None if name is None else names.index(name) for e, name in given.items()}
    if len(places) == len(data.names) and not names:
        raise ValueError("targets says that no environment has an intervention. Pass at least one that may.")
    n = None if n_latents is None else int(n_latents)
    return Knowledge(n, int(max_targets), names, places, groups, _edge_prior(edge_prior, names))


def _targets(targets: Any, data: Environments) -> dict[int, Hashable]:
    if not isinstance(targets, Mapping):
        raise ValueError(
            f"targets is a {type(targets).__name__}. Pass a dict from environments to a latent's name or None."
        )
    given: dict[int, Hashable] = dict.fromkeys(data.controls)
    for env, name in targets.items():
        if env not in data.names:
            raise ValueError(f"targets has {env!r}, which is no environment. Use {listing(data.names)}.")
        if not isinstance(name, str | Integral | None):
            raise ValueError(
                f"targets[{env!r}] is {name!r}. Pass one latent's name, as text or a whole number, or None. "
                "Leave out an environment whose target is unknown or that has two."
            )
        if name is not None and data.names.index(env) in data.controls:
            raise ValueError(
                f"targets gives the observational environment {env!r} the target {name!r}. Leave it out of "
                "targets, or pass another observational=."
            )
        given[data.names.index(env)] = None if name is None else plain_name(name)
    return given


def _pairs(pairs: Any, data: Environments, given: dict[int, Hashable]) -> list[list[int]]:
    remedy = "Pass a list of (environment, environment), each two different ones that share a target."
    if isinstance(pairs, str | Mapping) or not isinstance(pairs, Iterable):
        raise ValueError(f"pairs is a {type(pairs).__name__}. {remedy}")
    places = []
    for pair in pairs:
        members = list(pair) if isinstance(pair, Iterable) and not isinstance(pair, str) else []
        if len(members) != 2 or members[0] == members[1]:
            raise ValueError(f"pairs has {pair!r}. {remedy}")
        for env in members:
            if env not in data.names:
                raise ValueError(f"pairs has {env!r}, which is no environment. Use {listing(data.names)}.")
            if given.get(data.names.index(env), "") is None:
                raise ValueError(
                    f"pairs has {env!r}, which observational or targets says has no intervention. Leave it out of "
                    "pairs, or pass observational=None if every environment has an intervention."
                )
        places.append([data.names.index(env) for env in members])
    return places


def _groups(pairs: list[list[int]], given: dict[int, Hashable], data: Environments) -> tuple[int, ...]:
    """Join the environments that are paired, or whose targets have one name."""
    named = [(e, name) for e, name in given.items() if name is not None]
    groups = list(range(len(data.names)))
    leaders = {name: e for e, name in reversed(named)}
    for a, b in pairs + [[leaders[name], e] for e, name in named]:
        low, high = sorted((groups[a], groups[b]))
        groups = [low if group == high else group for group in groups]
    for (a, first), (b, second) in combinations(named, 2):
        if groups[a] == groups[b] and first != second:
            raise ValueError(
                f"pairs gives {data.names[a]!r} and {data.names[b]!r} one target, but targets calls theirs "
                f"{first!r} and {second!r}. Use one name, or drop the pair."
            )
    return tuple(groups)


def _edge_prior(edge_prior: Any, names: tuple[Hashable, ...]) -> float | dict[tuple[int, int], float] | None:
    if edge_prior is None:
        return None
    if not isinstance(edge_prior, Mapping):
        if not isinstance(edge_prior, Real) or not 0 <= float(edge_prior) < 1:
            raise ValueError(
                f"edge_prior={edge_prior!r} can't be used. Pass a probability under 1, or {{(cause, effect): p}}."
            )
        return float(edge_prior)

    required: dict[Hashable, list[Hashable]] = {name: [] for name in names}
    for edge, p in edge_prior.items():
        if not isinstance(edge, tuple) or len(edge) != 2 or edge[0] == edge[1]:
            raise ValueError(f"edge_prior has the key {edge!r}. Pass (cause, effect), two different latents.")
        if unknown := [name for name in edge if name not in names]:
            raise ValueError(
                f"edge_prior has {listing(unknown)}, but targets names {listing(names) or 'no latent'}. "
                "Name each such latent with targets={environment: name}."
            )
        if not isinstance(p, Real) or not 0 <= float(p) <= 1:
            raise ValueError(f"edge_prior[{edge!r}] is {p!r}. Pass a probability from 0 to 1.")
        if p == 1:
            required[edge[1]].append(edge[0])
    try:
        TopologicalSorter(required).prepare()
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise ValueError(
            f"edge_prior requires the cycle {cycle}. Give one of its edges less than 1."
        ) from None
    return {(names.index(cause), names.index(effect)): float(p) for (cause, effect), p in edge_prior.items()}
