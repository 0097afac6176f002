"""The subcommands and their flags."""

import argparse
from pathlib import Path
from typing import NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pyro-crl: error: {message}. See {self.prog} --help.\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="pyro-crl", description="Bayesian causal representation learning.", allow_abbrev=False)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    fit = command("fit", "infer the latents, their graph and the targets from files")
    _add_data(fit)
    _add_model(fit)
    _add_effort(fit)
    fit.add_argument("--seed", type=int, default=0, metavar="S", help="the same seed gives the same result")
    fit.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    fit.add_argument("--n-jobs", type=int, metavar="N", help="the most processes that a large fit may use")
    fit.add_argument("--no-progress", action="store_true", help="show no progress bar")
    fit.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the report, the tables and the saved fit",
    )
    fit.add_argument("--show-images", action="store_true", help="put some of the images in the report")
    fit.add_argument("--force", action="store_true", help="replace an earlier result in DIR")

    show = command("show", "print the summary of a result")
    show.add_argument("folder", type=Path, metavar="DIR", help="a folder that fit wrote")

    _add_effort(
        command(
            "demo", "simulate the system of von Kügelgen et al. (2023), and show the result beside the truth"
        )
    )
    return top


def _add_effort(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--effort", choices=["quick", "default", "thorough"], default="default", help="time against certainty"
    )


def _add_data(fit: argparse.ArgumentParser) -> None:
    data = fit.add_argument_group("data")
    data.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="CSV, Excel, Parquet or h5ad: one for each environment, which takes the file's name; or one long table; "
        "or for each environment a folder of PNG, JPEG or TIFF images",
    )
    control = data.add_mutually_exclusive_group(required=True)
    control.add_argument(
        "--observational",
        action="append",
        metavar="NAME",
        help="the environment without an intervention; repeat it for several",
    )
    control.add_argument("--no-observational", action="store_true", help="there is no such environment")
    data.add_argument(
        "--env-column", metavar="COLUMN", help="the long table's column that names the environments"
    )
    data.add_argument("--columns", metavar="A,B,...", help="the columns to fit; by default all")
    data.add_argument("--layer", metavar="NAME", help="the layer of an h5ad file to fit; by default X")
    data.add_argument(
        "--counts", choices=["auto", "yes", "no"], default="auto", help="whether the values are counts"
    )
    data.add_argument(
        "--size-column", metavar="COLUMN", help="each row's size factor; by default its total count"
    )
    data.add_argument(
        "--covariates", metavar="A,B,...", help="columns that act on the measurements, such as the batch"
    )
    data.add_argument(
        "--replicates",
        metavar="NAME",
        help="the column whose groups of rows share an error, such as the well",
    )
    data.add_argument(
        "--allow-duplicates", action="store_true", help="rows that look like copies are separate measurements"
    )
    data.add_argument(
        "--decimal",
        nargs="?",
        const=",",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark, ',' or '.'; alone, a comma. The other one may then separate thousands",
    )


def _add_model(fit: argparse.ArgumentParser) -> None:
    model = fit.add_argument_group("model and prior knowledge")
    model.add_argument(
        "--n-latents", type=int, metavar="N", help="the number of latents; by default estimated"
    )
    model.add_argument(
        "--mechanisms",
        choices=["auto", "linear", "location_scale", "flow"],
        default="auto",
        help="how a latent may depend on its parents",
    )
    model.add_argument(
        "--noise", choices=["auto", "yes", "no"], default="auto", help="whether the measurements have noise"
    )
    model.add_argument(
        "--interventions",
        choices=["perfect", "soft"],
        default="perfect",
        help="soft ones keep their target's parents",
    )
    model.add_argument(
        "--max-targets", type=int, choices=[1, 2], default=1, help="latents that an experiment may hit"
    )
    model.add_argument(
        "--pair", nargs=2, action="append", metavar="ENV", help="two environments with one unknown target"
    )
    model.add_argument(
        "--target",
        nargs=2,
        action="append",
        default=[],
        metavar=("ENV", "NAME"),
        help="an environment's known target; the name '' means no intervention",
    )
    prior = model.add_mutually_exclusive_group()
    prior.add_argument("--edge-prior", type=float, metavar="P", help="the probability of each forward edge")
    prior.add_argument(
        "--edge",
        nargs=3,
        action="append",
        metavar=("CAUSE", "EFFECT", "P"),
        help="the probability of one edge between known targets; 0 forbids it and 1 requires it",
    )
