"""``pyro-crl show``: the summary of a saved result."""

from argparse import Namespace

from .._result import load
from .folder import POSTERIOR


def run(args: Namespace) -> None:
    if not (args.folder / POSTERIOR).is_file():
        raise ValueError(
            f"{str(args.folder)!r} holds no {POSTERIOR}. Pass the folder that was given to fit --out."
        )
    print(load(args.folder / POSTERIOR))
