"""``pyro-crl fit``: from files to a folder of results."""

import csv
from argparse import Namespace

from .._infer import infer
from . import folder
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
    columns = None
    if args.columns is not None:
        columns = [name.strip() for name in next(csv.reader([args.columns], skipinitialspace=True))]
    if args.env_column is None:
        envs = read_environments(files, args.decimal, columns)
    else:
        envs = read_long(files, args.env_column, args.decimal, columns)
    post = infer(
        envs,
        observational=args.observational,
        env_column=args.env_column,
        n_latents=args.n_latents,
        columns=columns,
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
    folder.write(post, args.out, args.force)
    print(post)


def _edges(given: list[list[str]]) -> dict[tuple[str, str], float]:
    try:
        return {(cause, effect): float(p) for cause, effect, p in given}
    except ValueError as error:
        raise ValueError(f"--edge takes a cause, an effect and a probability ({error}).") from error
