"""The one call."""

import logging
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, ValuesView
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Literal

import torch

from ._environments.arrays import holds_images, read_arrays
from ._environments.counts import check_counts
from ._environments.knowledge import Knowledge, read_knowledge
from ._environments.limits import check_arrays, check_limits
from ._environments.read import MIN_ROWS, SCREEN_COLUMNS, Reading, read
from ._environments.records import Environments
from ._environments.tables import listing
from ._inference.device import choose_device
from ._inference.effort import EFFORTS
from ._inference.encode.network import encode_rows
from ._inference.fit import fit
from ._inference.laplace.checking import check_sites
from ._inference.layout import Layout
from ._inference.request import Request
from ._inference.screen.survey import may_be_screen
from ._isolation import exclusive
from ._memory import memory_explained
from ._model import custom
from ._model.families import check_kind
from ._model.graphs import MAX_FULL, MAX_LATENTS
from ._model.interventions import INTERVENTIONS
from ._model.mechanisms import Mechanism
from ._model.own_noise import Noise
from ._model.program import Model
from ._model.subclasses import changes_only_priors, check_class
from ._posterior.provenance import Provenance
from ._posterior.record import Record, latent_names
from ._posterior.text import target_lines, wrap
from ._result import Posterior


@memory_explained()
def infer(
    envs: Any,
    *,
    observational: Hashable | list[Hashable] = 0,
    env_column: Hashable = None,
    n_latents: int | None = None,
    columns: Iterable[Hashable] | None = None,
    layer: str | None = None,
    counts: bool | Literal["auto"] = "auto",
    size_column: Hashable = None,
    covariates: Iterable[Hashable] | None = None,
    replicates: Hashable = None,
    allow_duplicates: bool = False,
    encoder: torch.nn.Module | None = None,
    model: type[Model] = Model,
    mechanisms: Literal["auto", "linear", "location_scale", "flow"] | type[Mechanism] = "auto",
    noise: bool | Literal["auto"] | Noise = "auto",
    interventions: Literal["perfect", "soft"] = "perfect",
    pairs: Iterable[tuple[Hashable, Hashable]] | None = None,
    max_targets: int = 1,
    targets: Mapping[Any, str | int | None] | None = None,
    edge_prior: float | Mapping[Any, float] | None = None,
    effort: Literal["quick", "default", "thorough"] = "default",
    seed: int = 0,
    device: str | torch.device | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Posterior:
    """Find the hidden causal variables behind several experiments, and a posterior over their graph.

    Each environment is an intervention on unknown latents, or on none. The mixing is nonlinear, and may be noisy.
    There may be up to 2,000 environments, and 5,000 columns or 100,000 of counts. NaN is a missing value.
    There may be up to 20 latents, or 50 with linear mechanisms and continuous columns without noise.

    Args:
        envs: a mapping from names to (rows, d) arrays, tensors or DataFrames; or a sequence of them, whose
            names are 0, 1, …; or, with ``env_column``, one long DataFrame or AnnData. In place of tables, each
            may be (rows, height, width) images, with or without channels first or last.
        observational: the name of the environment without an intervention, a list of such names, or None.
        env_column: the column of a long table, or of an AnnData's ``.obs``, that names each row's environment.
        n_latents: the number of latents. None estimates it.
        columns: the columns to fit, by name, or by position for arrays. None takes all.
        layer: the layer of an AnnData to fit. None takes ``.X``.
        counts: whether the values are counts, which are then negative binomial. "auto" decides from the data.
        size_column: the column of the table or of ``.obs`` with each row's size factor. None takes its total count.
        covariates: columns of the table or of ``.obs``, categorical or numeric, that act on the measurements.
        replicates: in a screen, the column of the table or of ``.obs`` whose groups of rows share an error of their
            own, as those of one well, donor, guide or run do.
        allow_duplicates: whether rows that look like copies of each other are separate measurements. If not, they are
            refused.
        encoder: a network of your own, from a float32 batch of rows of any shape to (rows, features). A copy of it is
            trained, but for its parameters that require no gradient. None takes the library's own for images, and
            none for tables.
        model: a subclass of :class:`Model` that changes priors or adds sites.
        mechanisms: how a latent may depend on its parents. "auto" lets each edge be straight or curved, and each noise
            term normal or not. A subclass of :class:`Mechanism` is a kind of your own.
        noise: whether the measurements have noise. "auto" decides from the data. An instance of :class:`Noise` is a law
            of your own.
        interventions: "perfect" ones cut their target from its parents. "soft" ones keep those, and perhaps their
            weights.
        pairs: environments, two at a time, that are known to share one unknown target.
        max_targets: the most latents that one environment may intervene on, 1 or 2.
        targets: known targets, as ``{environment: name}``. Equal names are one latent, and None is no intervention.
        edge_prior: the probability of each edge that a random order allows; or ``{(cause, effect): p}`` over
            names in ``targets``, where 0 forbids an edge and 1 requires it.
        effort: trades time against certainty.
        seed: the same seed gives the same result on one machine's CPU, with the same number of threads.
        device: where to fit. None takes a CUDA GPU if there is one that works, unless a Dask cluster shares the fit.
            The result is always on the CPU.
        n_jobs: the most processes among which a large fit on the CPU shares its flows, as in joblib. None takes one
            for each flow, unless torch has a single thread. The result does not depend on it.
        progress: whether to show a progress bar.

    Raises:
        ValueError: before any fitting, if the input can't be used.
        RuntimeError: if the fit diverges even when retried.
        MemoryError: if the data need more memory than is free.
    """
    if effort not in tuple(EFFORTS):
        raise ValueError(f"effort={effort!r} is unknown. Pass 'quick', 'default' or 'thorough'.")
    if not isinstance(seed, Integral) or not 0 <= seed < 1 << 63:
        raise ValueError(f"seed={seed!r} can't be used. Pass a whole number from 0 to 2**63 - 1.")
    check_class(model)
    check_kind(mechanisms, "auto")
    if not isinstance(noise, bool | Noise) and noise != "auto":
        raise ValueError(
            f"noise={noise!r} is unknown. Pass 'auto', True or False, or an instance of a Noise."
        )
    law, noisy = (noise, True) if isinstance(noise, Noise) else (None, noise)
    if law is not None and (counts is True or size_column is not None or covariates is not None):
        raise ValueError(
            f"{type(law).__name__} is the law of the readings as they are, so it leaves no place for counts=True, "
            "size_column= or covariates=. Leave out those, or noise=."
        )
    if interventions not in tuple(INTERVENTIONS):
        raise ValueError(f"interventions={interventions!r} is unknown. Pass 'perfect' or 'soft'.")
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or not n_jobs):
        raise ValueError(
            f"n_jobs={n_jobs!r} can't be used. Pass a number of processes, -1 for all cores, or None."
        )
    envs = list(envs) if isinstance(envs, Iterator | ValuesView) else envs
    if by_network := encoder is not None or holds_images(envs):
        modelled = counts is True, size_column is not None, covariates is not None, replicates is not None
        _check_encoder(encoder, any(modelled) or noisy is True)
        data, noisy = read_arrays(envs, observational, columns, env_column, layer), False
    else:
        least = min(int(n_latents), MAX_LATENTS) if isinstance(n_latents, Integral) else 1
        as_counts = check_counts(counts, size_column, noisy, observational is not None)
        screen = noisy is not False and law is None and least <= MAX_FULL
        reading = Reading(
            as_counts if law is None else False, layer, covariates, size_column, replicates, screen
        )
        data = read(envs, observational, columns, env_column, least, reading)
    place = choose_device(device, data)
    pairs = list(pairs) if isinstance(pairs, Iterator) else pairs
    knowledge = read_knowledge(data, n_latents, max_targets, targets, pairs, edge_prior)
    if by_network:
        room = check_arrays(data, knowledge, MAX_FULL, allow_duplicates)
    else:
        plain = mechanisms in ("auto", "linear") and noisy is not True and not data.columns.counts
        plain = plain and changes_only_priors(model)
        room = check_limits(data, knowledge, MAX_LATENTS if plain else MAX_FULL, MAX_FULL, allow_duplicates)
    request = Request(
        data,
        knowledge,
        room,
        mechanisms,
        noisy,
        law,
        INTERVENTIONS[interventions],
        model,
        EFFORTS[effort],
        n_jobs and int(n_jobs),
        partial(_log_targets, data, knowledge),
    )
    _check_screen(request, replicates)
    provenance = Provenance.of(
        observational=observational,
        env_column=env_column,
        n_latents=knowledge.n_latents,
        columns=None if columns is None else list(data.columns.fitted),
        layer=layer,
        counts=counts,
        size_column=size_column,
        covariates=[covariate.name for covariate in data.columns.covariates] or None,
        replicates=replicates,
        allow_duplicates=allow_duplicates,
        encoder=encoder if encoder is None else type(encoder),
        model=None if model is Model else model,
        mechanisms=mechanisms,
        noise=noise,
        interventions=interventions,
        pairs=pairs,
        max_targets=max_targets,
        targets=targets,
        edge_prior=edge_prior,
        effort=effort,
        seed=int(seed),
        device=str(place),
    )
    with exclusive(int(seed), place):
        if model is not Model:
            check_sites(request.layout(knowledge.n_latents or min(room, knowledge.experiments), place))
        if isinstance(mechanisms, type):
            custom.check(mechanisms, knowledge.n_latents or room)
        if by_network:
            encoded = encode_rows(data, knowledge, encoder, request.effort, place, progress)
            request = replace(
                request, data=encoded.data, room=len(encoded.data.columns.fitted), unseen=encoded.unseen
            )
        record = Record.of(request, fit(request, place, progress), effort, int(seed), provenance, progress)
    if by_network:
        record = replace(record, encoder=encoded.encoder, curves=encoded.curves + record.curves)
    posterior = Posterior(record)
    for finding in posterior.check().findings:
        if finding.failed:
            warnings.warn(str(finding), stacklevel=3)
    return posterior


def _check_encoder(encoder: object, modelled: bool) -> None:
    if encoder is not None and not isinstance(encoder, torch.nn.Module):
        raise ValueError(
            f"encoder={encoder!r} is not a network. Pass an instance of torch.nn.Module, or None."
        )
    if modelled:
        raise ValueError(
            "A network reads these rows, so they have no model of counts, covariates or noise. Leave out counts=, "
            "size_column=, covariates=, replicates= and noise=."
        )


def _check_screen(request: Request, replicates: Hashable) -> None:
    if may_be_screen(request):
        return
    screen = (
        f"a screen, which has counts or at least {SCREEN_COLUMNS} columns, a control and at most {MAX_FULL} latents. "
        "It has no place for noise=False or a Noise"
    )
    if replicates is not None:
        raise ValueError(
            f"replicates= is for {screen}. Leave it out, or make each replicate an environment of its own."
        )
    if small := [
        name for name, x in zip(request.data.names, request.data.values, strict=True) if len(x) < MIN_ROWS
    ]:
        raise ValueError(
            f"Fewer than {MIN_ROWS} rows, as in {listing(small)}, are only for {screen}. Leave those out."
        )


def _log_targets(data: Environments, knowledge: Knowledge, layout: Layout, probs: torch.Tensor) -> None:
    candidates = layout.candidates.expand(len(probs), -1, -1).cpu().numpy()
    lines = target_lines(data.names, latent_names(data, knowledge, layout), candidates, probs.cpu().numpy())
    logging.getLogger("pyro_crl").info("\n".join(map(wrap, lines)))
