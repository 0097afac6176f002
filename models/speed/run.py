"""The benchmark: today's code beside the released one, with each fit alone on the machine in a fresh process."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch

from pyro_crl import Simulation, metrics

from ..study import Result
from . import baseline, flows, parts
from .cases import CASES, Case

ROOT = Path(__file__).parents[2]
RELEASED = "2ac2d4c44647fb9e6b5f0c9dee7c8a0141e84cfd"
LOOK = 0.25  # seconds between looks at the memory
PARTS = (*CASES, "flows", "parts")


def run(names: Sequence[str], folder: Path, draws: int | None, device: str, against: str | None) -> None:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, on {device}")
    with tempfile.TemporaryDirectory() as scratch:
        versions = {"today": ROOT} | ({"before": checked_out(against, Path(scratch))} if against else {})
        rows = []
        for name in (name for name in names if name in CASES):
            for draw in range(draws or CASES[name].draws):
                truth = CASES[name].system(draw, folder)
                for version, source in versions.items():
                    result = measured(CASES[name], truth, source, device)
                    rows.append({"case": name, "version": version, **result})
                    print(
                        name,
                        draw,
                        version,
                        {key: round(value, 4) for key, value in result.items()},
                        flush=True,
                    )
    if rows:
        print(
            f"\nMedians, and the share of fits that are right\n{(table := summary(rows)).round(3).to_string()}"
        )
    if "paper" in names:
        seconds = baseline.paper_seconds(
            np.stack(list(CASES["paper"].system(0, folder).envs.values())), device
        )
        ratio = seconds / table.seconds.today["paper"]
        print(
            f"\nThe paper's recipe takes {seconds / 3600:.1f} hours (extrapolated), or {ratio:.0f} times as long."
        )
    if "flows" in names:
        print(f"\nForward and backward passes of the flows alone\n{flows.table(device).round(1)}")
    if "parts" in names:
        print(f"\nThe library's own parts, on the CPU\n{parts.table().round(2)}")


def summary(rows: list[Result]) -> pd.DataFrame:
    """A row for each case. A ratio is the former version's figure over today's."""
    groups = pd.DataFrame(rows).groupby(["case", "version"], sort=False)
    table = groups.median().assign(right=groups.right.mean()).unstack(sort=False)
    for figure in ("seconds", "gigabytes") if "before" in table.seconds else ():
        table[figure, "ratio"] = table[figure, "before"] / table[figure, "today"]
    return table[["seconds", "gigabytes", "mcc", "right"]]


def checked_out(commit: str, folder: Path) -> Path:
    """A folder that holds the library as of this commit."""
    archive = folder / "library.zip"
    subprocess.run(["git", "archive", "--output", archive, commit, "pyro_crl"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder)
    return folder


def measured(case: Case, truth: Simulation, source: Path, device: str) -> Result:
    """With the library in the folder ``source``. The memory is that of the fit and its workers."""
    with tempfile.TemporaryDirectory() as scratch:
        file, peak = Path(scratch, "fit"), 0
        file.write_bytes(pickle.dumps((truth.envs, case.arguments | {"device": device})))
        command = [sys.executable, "-P", Path(__file__).with_name("fit.py"), file]
        with psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(source)}) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    family = process, *process.children(recursive=True)
                    peak = max(peak, sum(each.memory_info().rss for each in family))
                time.sleep(LOOK)
        if process.returncode:
            raise RuntimeError(f"The fit by the library in {source} failed.")
        seconds, found = pickle.loads(file.read_bytes())
    return {"seconds": seconds, "gigabytes": peak / 1e9} | _accuracy(found, truth, case)


def _accuracy(found: dict[str, Any], truth: Simulation, case: Case) -> Result:
    if len(found["map_graph"]) != len(truth.graph):
        return {"mcc": 0.0, "shd": np.nan, "right": False}
    order = metrics.match(found["latents"], truth.latents, method=case.method)
    shd = metrics.shd(found["map_graph"], truth.graph, order)
    right = shd == 0 and np.array_equal(found["target_probs"][:, order] > 0.5, truth.targets)
    return {
        "mcc": metrics.mcc(found["latents"], truth.latents, method=case.method),
        "shd": shd,
        "right": right,
    }
