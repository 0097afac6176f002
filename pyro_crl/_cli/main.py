"""Running a subcommand, with each warning and error as one line."""

import io
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from .._memory import memory_explained
from .arguments import parser

# The library's messages name its keyword arguments.
FLAGS = {
    "observational=None": "--no-observational",
    "or pass None if there is none": "or pass --no-observational",
    "targets={environment: name}": "--target ENV NAME",
    "allow_duplicates=True": "--allow-duplicates",
    "noise=True": "--noise yes",
    "noise=False": "--noise no",
    "counts=True": "--counts yes",
    "counts=False": "--counts no",
    'interventions="soft"': "--interventions soft",
    **{
        f"{name}=": f"--{name.replace('_', '-')}"
        for name in (
            "columns",
            "env_column",
            "observational",
            "n_latents",
            "n_jobs",
            "max_targets",
            "layer",
            "size_column",
            "covariates",
            "replicates",
        )
    },
    'mechanisms="flow"': "--mechanisms flow",
    'device="cpu"': "--device cpu",
    'effort="thorough"': "--effort thorough",
}


def main(argv: Sequence[str] | None = None) -> None:
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = import_module(f".{args.command}", __package__)
        with warnings.catch_warnings(), memory_explained():
            warnings.showwarning = lambda message, *_, **__: print(_line("warning", message), file=sys.stderr)
            warnings.filterwarnings("ignore", r"Failed \(")  # the summary has every failed check
            command.run(args)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        sys.exit(_line("error", error))
    except KeyboardInterrupt:
        print("pyro-crl: interrupted", file=sys.stderr)
        sys.exit(130)


def _line(kind: str, message: object) -> str:
    text = " ".join(str(message).split()) or type(message).__name__
    for keyword, flag in FLAGS.items():
        text = re.sub(rf"\b{re.escape(keyword)}(?=\w)", f"{flag} ", text).replace(keyword, flag)
    return f"pyro-crl: {kind}: {text}"
