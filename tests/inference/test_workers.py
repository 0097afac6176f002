import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from joblib import parallel_config

from pyro_crl import simulate
from pyro_crl._inference import workers
from pyro_crl._inference.training import Stage
from pyro_crl._model.flow import Flow

ENVS = simulate(rows=100).envs


@pytest.fixture
def split(hasty, monkeypatch):
    """The numbers of a fit that is split by flow, though it is small."""
    monkeypatch.setattr(workers, "LEAST_WORK", 0)

    def fit(mechanisms="linear", **arguments):
        post = hasty(ENVS, mechanisms=mechanisms, device="cpu", **arguments)
        return np.concatenate([post.edge_probs, *post.latents.values()]).tolist()

    return fit


def test_only_large_batches_are_split():
    assert [len(group) for group in workers.groups(Flow(1, 5), 18)] == [18]
    assert [group.tolist() for group in workers.groups(Flow(1, 20), 2)] == [[0], [1]]


@pytest.mark.parametrize(("n_jobs", "backend"), [(1, "loky"), (2, "loky"), (2, "multiprocessing")])
def test_tasks_run_where_they_are_told_to_and_on_different_seeds(n_jobs, backend):
    stage = Stage("", 0, 0, 0, False, n_jobs=n_jobs)
    with parallel_config(backend=backend):
        first, second = workers.spread(
            [lambda _: (os.getpid(), torch.rand(1))] * 2, stage, torch.device("cpu")
        )
    assert (first[0] == os.getpid()) == (n_jobs == 1) and first[1] != second[1]


@pytest.mark.parametrize("mechanisms", ["linear", pytest.param("location_scale", marks=pytest.mark.slow)])
def test_the_result_does_not_depend_on_the_processes(mechanisms, split):
    assert split(mechanisms, n_jobs=1) == split(mechanisms, n_jobs=2)


@pytest.mark.slow
def test_threads_take_turns(split):
    alone = split(n_jobs=1)
    with parallel_config(backend="threading"):
        assert split(n_jobs=2) == alone
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: split(n_jobs=1), range(2))) == [alone, alone]


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_result(split):
    dask = pytest.importorskip("distributed")
    cluster = dask.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, dask.Client(cluster), dask.get_task_stream() as stream, parallel_config(backend="dask"):
        result = split(n_jobs=-1)
    assert stream.data and result == split(n_jobs=1)


@pytest.mark.slow
def test_an_interrupt_leaves_no_process_behind():
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"  # a background job ignores it
        "import pyro_crl as p; p.infer(p.simulate(14, rows=1000).envs, effort='thorough', n_jobs=2, device='cpu')"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as fit:
        parent = psutil.Process(fit.pid)
        while fit.poll() is None and sum(child.cpu_times().user > 1 for child in parent.children()) < 2:
            time.sleep(0.2)
        children = parent.children(recursive=True)
        fit.send_signal(signal.SIGINT)  # to the caller alone, as a notebook does
        try:
            assert b"KeyboardInterrupt" in fit.communicate(timeout=60)[1]
        finally:
            fit.kill()
    left = psutil.wait_procs(children, timeout=5)[1]
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
