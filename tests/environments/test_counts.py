import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import pyro_crl
from pyro_crl._environments.new_rows import new_rows
from pyro_crl._environments.read import Reading, read

GENES = [f"g{j}" for j in range(12)]


@pytest.fixture
def cells(rng):
    counts = rng.negative_binomial(2, 2 / (2 + np.linspace(1, 40, 12)), (120, 12))
    return pd.DataFrame(counts, columns=GENES).assign(
        target=np.repeat(["NT1", "NT2", "A", "B"], 30), lane=["x", "y"] * 60, size=rng.uniform(1, 2, 120)
    )


def reading(table, **given):
    return read(table, ["NT1", "NT2"], GENES, "target", 1, Reading(**{"counts": "auto"} | given))


def test_counts_are_told_from_other_whole_numbers(cells, rng):
    assert reading(cells).columns.counts
    for others in (cells[GENES] + 2000, rng.integers(0, 3, (120, 12)), cells[GENES] - 1):
        assert not reading(cells.assign(**pd.DataFrame(others, columns=GENES))).columns.counts
    assert not reading(cells, counts=False).columns.counts


def test_the_light_tunnels_readings_are_no_counts(data_folder):
    sensors = ["current", "ir_1", "ir_2", "ir_3", "vis_1", "vis_2", "vis_3", "angle_1", "angle_2"]
    envs = [
        pd.read_csv(data_folder / f"light_tunnel/uniform_{name}.csv") for name in ("reference", "red_strong")
    ]
    assert not read(envs, 0, sensors, reading=Reading("auto")).columns.counts


def test_size_factors_may_have_any_scale(cells):
    first, second = (reading(cells.assign(size=cells["size"] * k), size_column="size") for k in (1, 1e9))
    assert np.concatenate(first.known) == pytest.approx(np.concatenate(second.known))
    assert np.diff(first.known[0][:, -1]) == pytest.approx(np.diff(np.log(cells["size"][:30])))


def test_covariates_are_centred_and_new_rows_are_coded_alike(cells):
    data = reading(cells, covariates=["lane", "size"])
    assert data.controls == (0, 1) and data.columns.fitted == tuple(GENES)
    assert np.concatenate(data.known)[:, :-1].mean(0) == pytest.approx(0, abs=1e-9)
    assert new_rows(cells[60:90], data.columns).known == pytest.approx(data.known[2])
    with pytest.warns(UserWarning, match="did not see 'z' in 'lane'"):
        assert not new_rows(cells.assign(lane="z"), data.columns).known[:, :2].any()


def test_wide_sparse_counts_are_not_made_dense(rng):
    envs = [scipy.sparse.random_array((40, 30_000), density=0.01, format="csr", rng=rng) for _ in range(2)]
    for x in envs:
        x.data = rng.geometric(0.3, x.nnz).astype(np.float32)
    data = read(envs, 0, None, reading=Reading("auto"))
    assert data.columns.counts and all(x.whole is given for x, given in zip(data.values, envs, strict=True))


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda t: t.assign(g3=t.g3 + 0.5), {"counts": True}, "not whole.*'g3'.*raw counts"),
        (lambda t: t.assign(g3=-t.g3), {"counts": True}, "negative.*'g3'"),
        (
            lambda t: t.assign(**t[GENES].mul(t.index != 70, axis=0)),
            {},
            "'A' has rows whose counts are all zero.*70",
        ),
        (
            lambda t: t.assign(again=t.target + "!"),
            {"covariates": ["again"]},
            "'again' is the experiment's label",
        ),
        (
            lambda t: t.assign(dose=t.index // 30 * 0.3),
            {"covariates": ["dose"]},
            "'dose' is the experiment's label",
        ),
        (pd.DataFrame, {"covariates": ["target"]}, "'target' is the experiment's label"),
        (pd.DataFrame, {"covariates": "lane"}, "not a list"),
        (pd.DataFrame, {"covariates": ["plate"]}, "no column 'plate'"),
        (lambda t: t.assign(lane=t.lane.shift(2)), {"covariates": ["lane"]}, "'lane' has 2 missing"),
        (lambda t: t.assign(size=t["size"] - 1.5), {"size_column": "size"}, "not positive"),
        (pd.DataFrame, {"size_column": "size", "counts": False}, "size_column= is for counts"),
        (pd.DataFrame, {"counts": True, "observational": None}, "need a control"),
        (pd.DataFrame, {"layer": "raw"}, "is for an AnnData"),
        (pd.DataFrame, {"observational": ["NT1", "NT3"]}, "No environment is named 'NT3'"),
    ],
)
def test_a_bad_screen_is_refused_before_any_fit(spoil, arguments, message, cells, monkeypatch):
    monkeypatch.setattr("pyro_crl._infer.fit", lambda *_: pytest.fail("the fit started"))
    with pytest.raises(ValueError, match=message):
        pyro_crl.infer(
            spoil(cells), **{"env_column": "target", "observational": "NT1", "columns": GENES} | arguments
        )


def automatic(table, **given):
    return read(table.drop(columns=["lane", "size"]), ["NT1", "NT2"], None, "target", 1, Reading(**given))


def test_columns_of_other_values_among_counts_are_refused_by_name(cells, rng):
    table = cells.assign(pct_mito=10 * rng.random(120), score=rng.normal(size=120))
    with pytest.raises(ValueError, match="column 'pct_mito', 'score'.*covariates=.*counts=False"):
        automatic(table, counts="auto")
    assert not automatic(table, counts=False).columns.counts
    assert automatic(table, counts="auto", covariates=["pct_mito", "score"]).columns.counts


def test_one_normalised_environment_among_counts_is_refused_by_name(cells):
    table = pd.concat([cells] * 4 + [cells[60:80].assign(**cells[GENES] / 7, target="C")])
    with pytest.raises(ValueError, match="'C' has values that are negative or not whole"):
        automatic(table, counts="auto")


def test_a_row_of_means_leaves_the_rest_counts(cells):
    table = pd.concat([cells, cells[GENES].agg(["mean"]).assign(target="B")], ignore_index=True)
    assert automatic(table, counts="auto").columns.counts


@pytest.mark.parametrize(
    "names", [["total"], ["n_genes"], ["total", "n_genes"], ["total", "n_counts", "n_genes"]]
)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_total_of_the_other_counts_is_no_gene(names, sparse, cells):
    totals = cells[GENES].sum(axis=1)
    added = pd.DataFrame({"total": totals, "n_counts": totals, "n_genes": cells[GENES].gt(0).sum(axis=1)})
    table = pd.concat([added[names], cells[GENES]], axis=1)
    envs = [scipy.sparse.csr_array(x) if sparse else x for x in (table[:60], table[60:])]
    with pytest.warns(UserWarning, match="Left out, being the total"):
        data = read(envs, 0, None, reading=Reading("auto"))
    assert np.array_equal(data.values[1][:], cells[GENES][60:])
    assert np.exp(data.known[1][:, -1]) == pytest.approx(totals[60:])
    assert np.array_equal(new_rows(envs[1], data.columns).values[:], cells[GENES][60:])


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    ("counted", "sizes", "kept"),
    [(True, [50, 50, 50, 2, 1], 4), (False, [50, 50, 50, 2], 3), (False, [50, 50, 3, 2], 4)],
    ids=["counts", "a stray group", "a plate"],
)
def test_groups_of_two_rows_are_kept_only_in_a_screen(counted, sizes, kept, rng):
    shape = sum(sizes), 40
    table = pd.DataFrame(rng.negative_binomial(2, 0.3, shape) if counted else rng.normal(size=shape))
    table["group"] = np.repeat(range(len(sizes)), sizes)
    data = read(table, 0, None, "group", 1, Reading("auto", screen=True))
    assert list(map(len, data.values)) == sizes[:kept] and data.columns.counts == counted
