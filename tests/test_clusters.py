"""A screen whose counts are a Dask array, so that workers pass over its rows."""

import logging
import os

import joblib
import numpy as np
import pytest
import scipy.sparse
import torch

import pyro_crl
from pyro_crl._environments import matrices
from pyro_crl._environments.new_rows import new_rows
from pyro_crl._environments.read import Reading, read
from pyro_crl._inference import device
from pyro_crl._inference.screen.background import fit_background
from pyro_crl._inference.screen.table import Table
from pyro_crl._model.column_laws import law_of

anndata, array, distributed = map(pytest.importorskip, ["anndata", "dask.array", "distributed"])

TARGETS = np.array([-1, 0, 0, 1, 1, -1])[:, None] == np.arange(2)
GIVEN = {"env_column": "guide", "observational": 0, "effort": "quick", "progress": False, "device": "cpu"}


@pytest.fixture(scope="module")
def cells():
    """Shuffled, so that each of the array's chunks has rows of every guide."""
    settings = {"n_columns": 60, "rows": 250, "depth": 2000, "background": 2, "mixing": "linear", "seed": 1}
    truth = pyro_crl.simulate(
        2, targets=TARGETS, weights=[[0, 1.0], [0, 0]], intervened_means=[-3.5, 3.5], **settings
    )
    order = np.random.default_rng(0).permutation(len(TARGETS) * 250)
    found = anndata.AnnData(scipy.sparse.csr_matrix(np.concatenate(list(truth.envs.values()))[order]))
    found.obs["guide"] = order // 250
    return found


def lazy(cells):
    return anndata.AnnData(array.from_array(cells.X, (500, -1), asarray=False), cells.obs)


def checked(cells, counts="auto"):
    return read(cells, 0, None, "guide", 2, Reading(counts))


def test_shards_give_the_sums_of_the_whole(cells):
    def fitted(cells):
        torch.manual_seed(0)
        table = Table.of(checked(cells), torch.device("cpu"))
        columns, sums = fit_background(law_of(True), table, True, lambda: None)
        signal = columns.factors.signal(columns.modes, table.known, 0.0)
        return len({id(x.whole) for x in table.values}), (signal, sums.information, sums.pearson)

    (one, whole), (three, shared) = fitted(cells), fitted(lazy(cells))
    assert (one, three) == (1, 3)
    torch.testing.assert_close(shared, whole, rtol=1e-3, atol=1e-3)


def test_chunks_of_columns_give_shards_of_their_size(cells):
    by_columns = array.from_array(cells.X.tocsc(), (-1, 20), asarray=False)
    data, expected = checked(anndata.AnnData(by_columns, cells.obs)), checked(cells)
    assert len({id(x.whole) for x in data.values}) == 3
    assert all(np.array_equal(a[:], b[:]) for a, b in zip(data.values, expected.values, strict=True))


def test_a_cluster_takes_the_cpu_though_the_client_has_a_gpu(cells, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device, "_fault", lambda _: None)
    assert device.choose_device(None, checked(cells)).type == "cuda"
    assert device.choose_device(None, checked(lazy(cells))).type == "cpu"
    client = distributed.Client(processes=False, n_workers=1, dashboard_address=None)
    with client, joblib.parallel_config(backend="dask"):
        assert device.choose_device(None, checked(cells)).type == "cpu"


def test_a_fault_in_a_shard_is_named(cells):
    spoilt = cells.copy()
    spoilt.X.data[spoilt.X.indptr[np.flatnonzero(cells.obs.guide == 4)[0]]] = -2
    with pytest.raises(
        ValueError, match="Environment 4 has values that are negative or not whole, such as -2"
    ):
        checked(lazy(spoilt), True)


def test_a_file_is_read_lazily(cells, tmp_path):
    """As the manual has it."""
    cells.write_h5ad(path := tmp_path / "screen.h5ad")
    with pytest.importorskip("h5py").File(path) as file:
        obs, var = (anndata.io.read_elem(file[name]) for name in ("obs", "var"))
        on_disk = anndata.AnnData(anndata.experimental.read_elem_lazy(file["X"], chunks=(400, -1)), obs, var)
    data, expected = checked(on_disk), checked(cells)
    for e in range(len(TARGETS)):
        assert np.array_equal(np.hstack(data.measured(e)[:]), np.hstack(expected.measured(e)[:]))
    assert np.array_equal(new_rows(on_disk, data.columns)[:][0], cells.X.toarray())


@pytest.mark.slow
def test_a_cluster_shares_the_rows_and_survives_a_worker(cells, monkeypatch, caplog):
    """The worker dies with shards in its memory, once the targets are known."""
    local, fetched, killed = pyro_crl.infer(cells, **GIVEN), [], []
    index = matrices.Matrix.__getitem__
    monkeypatch.setattr(
        matrices.Matrix, "__getitem__", lambda *given: fetched.append(rows := index(*given)) or rows
    )
    monkeypatch.setattr("pyro_crl._environments.counts.GLANCED_ROWS", 100)
    monkeypatch.setattr("pyro_crl._inference.screen.panel.CHECKED_ROWS", 50)
    monkeypatch.setattr("pyro_crl._inference.screen.shifts.PAIRS", 10)

    def kill(_):
        holder, held = max(client.has_what().items(), key=lambda pair: len(pair[1]))
        killed.append((holder, held))
        os.kill(client.run(os.getpid)[holder], 9)

    caplog.set_level(logging.INFO, "pyro_crl")
    monkeypatch.setattr(logging.getLogger("pyro_crl"), "filters", [kill])
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        shared = pyro_crl.infer(lazy(cells), **GIVEN)
        ((holder, held),) = killed
        assert held and holder not in client.has_what()

    assert sum(map(len, fetched)) < cells.n_obs / 2  # samples, and no pass
    assert shared.latent_names == local.latent_names
    assert np.abs(shared.target_probs - local.target_probs).max() < 0.01
    assert np.abs(shared.edge_probs - local.edge_probs).max() < 0.05
    assert pyro_crl.metrics.mcc(shared.latents, local.latents) > 0.999
    assert np.abs(shared.effects().effect - local.effects().effect).max() < 0.05
