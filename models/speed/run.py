"""The benchmark: each fit alone on the machine, in a fresh process."""

import multiprocessing
import pickle
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch

from ..study import Result, gigabytes, score, timed_fit
from . import baseline, flows
from .cases import CASES
from .sampler import sampling

LOOK = 1.0  # seconds between looks at the memory of workers
PARTS = (*CASES, "flows")


def run(names: Sequence[str], folder: Path, draws: int | None, device: str) -> None:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, on {device}")
    if fits := [name for name in names if name in CASES]:
        _fits(fits, folder, draws, device)
    if "flows" in names:
        print(f"\nForward and backward passes of the flows alone\n{flows.table(device).round(1)}")


def _fits(names: Sequence[str], folder: Path, draws: int | None, device: str) -> None:
    rows = []
    for name in names:
        for draw in range(draws or CASES[name].draws):
            result = _in_a_fresh_process(name, draw, folder, device)
            stages = pd.DataFrame(result.pop("stages")).fillna(0)
            print(
                f"\n{name} {draw}: {result['seconds']:.0f} s, {result['gigabytes']:.2f} GB, MCC {result['mcc']:.4f}"
            )
            print(f"{stages.eval('a_second = steps / seconds').round(1)}", flush=True)
            rows.append({"case": name, **result})
    table = pd.DataFrame(rows).fillna(0).groupby("case", sort=False).median()
    print(f"\nMedians; the last columns are shares of the time\n{table.round(4).to_string()}")
    if "base" in table.index:
        grown = table.loc[
            table.index.isin(["rows", "columns", "environments", "latents"]), ["seconds", "gigabytes"]
        ]
        print(
            f"\nTen times as many, relative to base\n{(grown / table.loc['base', grown.columns]).round(1)}\n"
        )
    if "paper" in names:
        seconds = baseline.paper_seconds(
            np.stack(list(CASES["paper"].system(0, folder).envs.values())), device
        )
        ratio = seconds / table.seconds["paper"]
        print(
            f"The paper's recipe takes {seconds / 3600:.1f} hours (extrapolated), or {ratio:.0f} times as long."
        )


def _in_a_fresh_process(name: str, draw: int, folder: Path, device: str) -> Result:
    """Another process simulates, so that this adds nothing to the fit's memory."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        file = Path(scratch, "system")
        pool.submit(_simulate, name, draw, folder, file).result()
        future, peak = pool.submit(_fit, name, file, device), 0.0
        while wait([future], LOOK).not_done:
            peak = max(peak, _memory() / 1e9)
    return future.result() | {"gigabytes": max(peak, future.result()["gigabytes"])}


def _simulate(name: str, draw: int, folder: Path, file: Path) -> None:
    file.write_bytes(pickle.dumps(CASES[name].system(draw, folder)))


def _memory() -> int:
    """Of the fit and its workers."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def _fit(name: str, file: Path, device: str) -> Result:
    with file.open("rb") as stream:
        truth = pickle.load(stream)
    with warnings.catch_warnings(action="ignore"), sampling() as profile:
        post, seconds = timed_fit(truth.envs, device=device, **CASES[name].arguments)
    result: Result = {"seconds": seconds, "gigabytes": gigabytes(), "linear": post.mechanisms == "linear"}
    scores = score(post, truth, seconds)
    result |= {key: scores[key] for key in ("right", "mcc")}
    if device != "cpu":
        result["device gigabytes"] = torch.cuda.max_memory_allocated() / 1e9
    shares = {kind: spent / seconds for kind, spent in sorted(profile.kinds.items())}
    return result | shares | {"stages": {"seconds": profile.stages, "steps": profile.steps}}
