"""``pyro-crl fit``: from files to a folder of results."""

import csv
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from .._infer import infer
from .._result import Posterior
from . import folder
from .images import read_folders
from .readers import expanded, read_environments, read_long


def run(args: Namespace) -> None:
    files = expanded(args.files)
    folder.check(args.out, args.force, files)
    edge_prior = _edges(args.edge) if args.edge else args.edge_prior
    for flag, keys in (
        ("--target", [env for env, _ in args.target]),
        ("--edge", [e[:2] for e in args.edge or []]),
    ):
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(
                f"{flag} is given twice for {twice[0]!r}. Give it once, or leave it to be inferred."
            )
    columns, covariates = _names(args.columns), _names(args.covariates)
    needed = columns and [*columns, *(covariates or ()), *filter(None, [args.size_column, args.replicates])]
    envs: Any
    if any(path.is_dir() for path in files) and args.env_column is None:
        envs = read_folders(files, not args.no_progress)
    elif args.show_images:
        raise ValueError("--show-images is for folders of images, and these are tables. Leave it out.")
    elif args.env_column is None:
        envs = read_environments(files, args.decimal, needed)
    else:
        envs = read_long(files, args.env_column, args.decimal, needed)
    with _showing_targets():
        post = _infer(envs, columns, covariates, edge_prior, args)
    folder.write(post, args.out, args.force, envs if args.show_images else None)
    print(post)
    print(f"The report is {args.out / 'report.html'}", file=sys.stderr)


def _infer(
    envs: Any, columns: list[str] | None, covariates: list[str] | None, edge_prior: Any, args: Namespace
) -> Posterior:
    controls = args.observational or [None]
    return infer(
        envs,
        observational=controls if len(controls) > 1 else controls[0],
        env_column=args.env_column,
        n_latents=args.n_latents,
        columns=columns,
        layer=args.layer,
        counts="auto" if args.counts == "auto" else args.counts == "yes",
        size_column=args.size_column,
        covariates=covariates,
        replicates=args.replicates,
        allow_duplicates=args.allow_duplicates,
        interventions=args.interventions,
        mechanisms=args.mechanisms,
        noise="auto" if args.noise == "auto" else args.noise == "yes",
        pairs=args.pair,
        max_targets=args.max_targets,
        targets={env: name or None for env, name in args.target},
        edge_prior=edge_prior,
        effort=args.effort,
        seed=args.seed,
        device=args.device,
        n_jobs=args.n_jobs,
        progress=not args.no_progress,
    )


def _names(text: str | None) -> list[str] | None:
    return (
        None if text is None else [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]
    )


@contextmanager
def _showing_targets() -> Iterator[None]:
    """The library logs them as soon as they are known. They go above the progress bars."""
    logger = logging.getLogger("pyro_crl")
    level, handler = logger.level, logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with logging_redirect_tqdm([logger]):
            yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def _edges(given: list[list[str]]) -> dict[tuple[str, str], float]:
    try:
        return {(cause, effect): float(p) for cause, effect, p in given}
    except ValueError as error:
        raise ValueError(f"--edge takes a cause, an effect and a probability ({error}).") from error
