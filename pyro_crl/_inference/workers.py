"""Splitting a batch of flows into groups, and running those in other processes.

Groups, seeds and threads depend on the problem and on the caller's threads, never on the number of processes.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from torch import Tensor
from tqdm.auto import tqdm

from .._isolation import isolated
from .._model.flow import Flow
from .training import Curve, Stage

Result = TypeVar("Result")

# A flow's work in a step is about its blocks times n². A group with less than this would spend much of each step
# in Python, which one batch pays for once.
LEAST_WORK = 750
IDLE_SECONDS = 20  # a budget: a worker process then ends by itself, and frees its memory
_ONE_AT_A_TIME = threading.Lock()  # workers may be threads, which share Pyro's handlers and torch's generator


def groups(flow: Flow, count: int) -> tuple[Tensor, ...]:
    """All of so many copies of a flow, or if there is work enough each one alone."""
    device = next(flow.parameters()).device
    copies = torch.arange(count, device=device)
    large = flow.blocks * flow.n**2 >= LEAST_WORK
    return copies.chunk(count if large and device.type == "cpu" else 1)


def spread(tasks: Sequence[Callable[[Stage], Result]], stage: Stage, device: torch.device) -> list[Result]:
    """Run each task with a seed of its own and an equal share of the threads."""
    threads = torch.get_num_threads()
    seeds = torch.randint(1 << 62, (len(tasks),)).tolist()
    share = max(1, threads // len(tasks))
    runs = [partial(_run, task, seed, share, device) for task, seed in zip(tasks, seeds, strict=True)]
    n_jobs = threads if stage.n_jobs is None else stage.n_jobs
    # A lone task is worth sending only to a cluster, whose backend ignores the number asked for.
    if n_jobs == 1 or device.type != "cpu" or (len(tasks) == 1 and effective_n_jobs(1) == 1):
        return [run(stage) for run in runs]
    # One process more than there are threads beats a last task that runs alone.
    workers = len(tasks) if stage.n_jobs is None else min(effective_n_jobs(n_jobs), len(tasks))
    # The multiprocessing backend can't hand back results in turn, and forks, which torch's threads don't survive.
    backend = None if get_active_backend()[0].supports_return_generator else "loky"
    pool = Parallel(
        workers, backend, return_as="generator", max_nbytes=None, idle_worker_timeout=IDLE_SECONDS
    )
    work = pool(delayed(_in_a_worker)(run, replace(stage, progress=False, curves=[])) for run in runs)
    done = list(tqdm(work, stage.name, len(tasks), leave=False, unit="group", disable=not stage.progress))
    stage.curves.extend(curve for _, curves in done for curve in curves)
    return [result for result, _ in done]


def _in_a_worker(run: Callable[[Stage], Result], stage: Stage) -> tuple[Result, list[Curve]]:
    with _ONE_AT_A_TIME:
        return run(stage), stage.curves


def _run(
    task: Callable[[Stage], Result], seed: int, threads: int, device: torch.device, stage: Stage
) -> Result:
    former = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with isolated(seed, device):
            return task(stage)
    finally:
        torch.set_num_threads(former)
