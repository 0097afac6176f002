"""Run a reference study and print its table, compare many small fits with the record, or time the library."""

import argparse
import os
import sys
from pathlib import Path

import pandas as pd

from . import regress, runner
from .speed import run as speed
from .speed.cases import CASES
from .studies import STUDIES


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

    if args.name == "regress":
        return _regress(args.results, args.jobs)

    study, data = STUDIES[args.name], Path()
    if study.data:
        if not folder or not Path(folder).is_dir():
            parser.error(f"{args.name} needs data. Pass an existing folder, or set PYRO_CRL_DATA.")
        data = Path(folder, study.data) if Path(folder, study.data).is_dir() else Path(folder)
    tasks = [runner.Task(args.name, study, draw, data) for draw in study.draws[: args.draws]]
    try:
        table = runner.run(tasks, args.results, args.jobs, runner.fingerprint())
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. Pass the folder that holds the study's files.")
    _show(table.drop(columns=["study", "text", *_lists(table)], errors="ignore"))
    if study.goals and len(table) == len(study.draws):
        _show(runner.goals(study, table))
    if study.report:
        study.report(table, args.results / args.name)


def _regress(results: Path, jobs: int) -> None:
    table = runner.run(regress.tasks(), results, jobs, runner.fingerprint())
    table.to_csv(results / regress.RECORD.name, index=False)
    record = pd.read_csv(regress.RECORD)
    comparison = regress.compare(table, record)
    _show(regress.changes(table, record))
    _show(comparison)
    print(f"\n{table.confounded.sum()} of {table.pairs.sum()} pairs are wrongly called confounded.")
    if comparison.worse.any():
        sys.exit(f"Worse than models/regress.csv in: {', '.join(comparison.figure[comparison.worse])}.")


def _lists(table: pd.DataFrame) -> list[str]:
    return [name for name, values in table.items() if isinstance(values.iloc[0], list)]


def _show(table: pd.DataFrame) -> None:
    print(f"\n{table.round(4).to_string(index=False)}")


if __name__ == "__main__":
    main()
