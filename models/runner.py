"""Running a study's draws, and keeping each result as it finishes."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed, parallel_config

import pyro_crl

from .study import Result, Study


@dataclass(frozen=True)
class Task:
    name: str
    study: Study
    draw: int
    data: Path


def fingerprint(folders: Iterable[Path] = (Path(pyro_crl.__file__).parent, Path(__file__).parent)) -> str:
    """A digest of the source code, of the library and of the studies."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.relative_to(folder).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def run(tasks: Sequence[Task], results: Path, jobs: int, source: str) -> pd.DataFrame:
    """A row for each task. Those already run with this source, data folder and number of jobs are reused."""

    def file(task: Task) -> Path:
        key = hashlib.sha256(f"{source} {jobs} {task.data.resolve()}".encode()).hexdigest()[:12]
        return results / task.name / key / f"{task.draw}.json"

    missing = [task for task in tasks if not file(task).exists()]
    with parallel_config("loky", inner_max_num_threads=1):
        work = (delayed(_run_one)(task, file(task)) for task in missing)
        for done, task in enumerate(Parallel(jobs, return_as="generator_unordered")(work), 1):
            print(f"{task.name} {task.draw} is done ({done} of {len(missing)})", flush=True)
    rows = [{"study": task.name, "draw": task.draw, **json.loads(file(task).read_text())} for task in tasks]
    return pd.DataFrame(rows)


def _run_one(task: Task, file: Path) -> Task:
    result: Result = task.study.run(task.draw, task.data)
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".tmp")
    draft.write_text(json.dumps(result))
    draft.replace(file)
    return task


def goals(study: Study, table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for goal in study.goals:
        value = goal.measure(table)
        ends = {">=": goal.least, "<=": goal.most}
        bound = ", ".join(f"{sign} {end:g}" for sign, end in ends.items() if np.isfinite(end))
        rows.append((goal.name, f"{value:.4g}", bound, goal.least <= value <= goal.most))
    return pd.DataFrame(rows, columns=["figure", "measured", "goal", "met"])
