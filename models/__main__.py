"""Run a reference study and print its table, check one draw of each against the record, or time the library."""

import argparse
import os
import sys
from pathlib import Path

import pandas as pd

from . import regress, runner
from .speed import run as speed
from .speed.cases import CASES
from .studies import QUICK, STUDIES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("name", choices=[*STUDIES, "regress", "speed"])
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="the study's data, or the folder that holds all data (PYRO_CRL_DATA)",
    )
    parser.add_argument("--draws", type=int, help="run only this many draws")
    parser.add_argument(
        "--jobs", type=int, default=2, help="draws at a time, a thread each; 1 uses all cores"
    )
    parser.add_argument("--results", type=Path, default=Path("results"), help="where results are kept")
    parser.add_argument("--cases", nargs="+", choices=speed.PARTS, help="for speed; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for speed")
    parser.add_argument(
        "--against", default=speed.RELEASED, help="for speed: the commit to compare with, or '' for none"
    )
    args = parser.parse_args()
    if args.jobs < 1 or (args.draws is not None and args.draws < 1):
        parser.error("--jobs and --draws must be 1 or more")
    folder = args.folder or os.environ.get("PYRO_CRL_DATA")
    if args.name == "speed":
        measured = {name for name, case in CASES.items() if case.needs_data}
        names = args.cases or [name for name in speed.PARTS if folder or name not in measured]
        if measured.intersection(names) and not Path(folder or "", "published").is_dir():
            parser.error("Some cases need data. Pass the folder that holds published/, or set PYRO_CRL_DATA.")
        return speed.run(names, Path(folder or ""), args.draws, args.device, args.against)

    tasks = []
    for name in QUICK if args.name == "regress" else [args.name]:
        study, data = STUDIES[name], Path()
        if study.data:
            if not folder or not Path(folder).is_dir():
                problem = f"{name} needs data. Pass an existing folder, or set PYRO_CRL_DATA."
                if args.name != "regress" or folder:
                    parser.error(problem)
                print(f"Skipped: {problem}")
                continue
            data = Path(folder, study.data) if Path(folder, study.data).is_dir() else Path(folder)
        count = 1 if args.name == "regress" else args.draws
        tasks += [runner.Task(name, study, draw, data) for draw in study.draws[:count]]
    try:
        table = runner.run(tasks, args.results, args.jobs, runner.fingerprint())
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. Pass the folder that holds the study's files.")

    if args.name == "regress":
        comparison = regress.compare(table, pd.read_csv(regress.RECORD))
        _show(comparison)
        sys.exit(
            "A false link above 0.9, or clearly worse than models/regress.csv."
            if comparison.worse.ne("").any()
            else 0
        )
    _show(table.drop(columns=["study", "text", *_lists(table)], errors="ignore"))
    if study.goals and len(table) == len(study.draws):
        _show(runner.goals(study, table))
    if study.report:
        study.report(table, args.results / args.name)


def _lists(table: pd.DataFrame) -> list[str]:
    return [name for name, values in table.items() if isinstance(values.iloc[0], list)]


def _show(table: pd.DataFrame) -> None:
    print(f"\n{table.round(4).to_string(index=False)}")


if __name__ == "__main__":
    main()
