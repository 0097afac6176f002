import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import pyro_crl
from pyro_crl._environments.new_rows import new_rows
from pyro_crl._environments.read import read


@pytest.fixture
def long(rng):
    table = pd.DataFrame(rng.normal(size=(150, 3)), [f"r{i}" for i in range(150)], ["u", "v", "w"])
    return table.assign(condition=["drug", *rng.choice(["control", "drug", "heat"], 149)])


def annotated(table, convert=np.asarray):
    anndata = pytest.importorskip("anndata")
    values = table.drop(columns="condition")
    obs = table[["condition"]].astype(pd.CategoricalDtype(["unused", "heat", "drug", "control"]))
    return anndata.AnnData(convert(values.to_numpy()), obs, pd.DataFrame(index=values.columns))


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, annotated, lambda t: annotated(t, scipy.sparse.csr_matrix)]
)
@pytest.mark.parametrize("columns", [None, ["w", "u"]])
def test_a_long_table_reads_as_its_groups_do(convert, columns, long):
    data = read(convert(long), "control", columns, "condition")
    assert data.names == tuple(long.condition.unique()) and data.names[data.observational] == "control"
    expected = long[columns or ["u", "v", "w"]]
    for name, x, index in zip(data.names, data.values, data.indices, strict=True):
        assert np.array_equal(x, expected[long.condition == name]) and index.equals(
            long.index[long.condition == name]
        )
    assert np.array_equal(
        new_rows(convert(long[["condition", "w", "v", "u"]]), data.columns).values[:], expected
    )


def test_to_frame_has_the_rows_of_a_long_table_in_their_order(long, hasty, tmp_path):
    post = hasty(long, env_column="condition", observational="control", columns=["u", "v"], n_latents=2)
    post.save(tmp_path / "fit")
    for frame in post.to_frame(), pyro_crl.load(tmp_path / "fit").to_frame():
        assert frame.environment.equals(long.condition)
        assert np.allclose(frame[post.latent_names], post.transform(long))


def test_the_environments_may_be_a_level_of_the_index(long):
    data = read(long.set_index("condition", append=True), "control", None, "condition")
    assert np.array_equal(data.values[0], long[long.condition == "drug"].iloc[:, :3])


def test_a_small_group_is_left_out_by_name(long):
    long.iloc[5:8, -1] = "rare"
    with pytest.warns(UserWarning, match="fewer than 20 rows: 'rare'"):
        data = read(long, "control", None, "condition")
    assert np.array_equal(np.concatenate(data.values)[data.order], long[long.condition != "rare"].iloc[:, :3])
    with pytest.raises(ValueError, match="'rare' has 3 rows"):
        read(long, "rare", None, "condition")


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda t: t.assign(condition=t.condition.shift(4)), {}, "4 in column 'condition'"),
        (lambda t: t.replace("heat", '"'), {}, "'condition' has the ditto mark"),
        (pd.DataFrame, {"env_column": "dose"}, "no column 'dose'.*'condition'"),
        (annotated, {"env_column": "dose"}, "obs has no column 'dose'.*'condition'"),
        (annotated, {"columns": ["u", "x"]}, "no column 'x'.*var_names"),
        (annotated, {"env_column": None}, "single AnnData.*env_column="),
        (pd.DataFrame, {"env_column": "u"}, "no two environments"),
        (pd.DataFrame, {"columns": ["u", "condition"]}, "names the environments"),
        (pd.DataFrame, {"env_column": ["condition", "u"]}, "is a list. Pass one name.*join"),
        (pd.DataFrame, {"size_column": ["u"]}, "is a list. Pass one name"),
        (lambda t: t[:0], {}, "The table has no rows"),
        (lambda t: {"control": t}, {}, "one long table"),
        (
            lambda t: pytest.importorskip("anndata").AnnData(scipy.sparse.eye(150, 5001).tocsr() / 2, t),
            {},
            "5,001 columns.*at most 5,000",
        ),
    ],
)
def test_a_bad_long_table_is_refused(spoil, arguments, message, long, monkeypatch):
    monkeypatch.setattr("pyro_crl._infer.fit", lambda *_: pytest.fail("the fit started"))
    with pytest.raises(ValueError, match=message):
        pyro_crl.infer(spoil(long), **{"env_column": "condition", "observational": "control", **arguments})


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix])
def test_a_view_of_a_backed_anndata_gives_its_rows(convert, long, tmp_path):
    annotated(long, convert).write_h5ad(tmp_path / "t.h5ad")
    kept = (long.condition != "heat").to_numpy()
    view = pytest.importorskip("anndata").read_h5ad(tmp_path / "t.h5ad", backed="r")[kept]
    data = read(view, "control", ["w", "u"], "condition")
    assert np.array_equal(np.concatenate(data.values)[data.order], long.loc[kept, ["w", "u"]])
    assert np.array_equal(new_rows(view, data.columns).values[:], long.loc[kept, ["w", "u"]])


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_an_anndata_on_disk_is_read_without_its_layers_and_stays_open(convert, long, tmp_path, monkeypatch):
    anndata, h5py, _ = map(pytest.importorskip, ["anndata", "h5py", "dask"])
    (whole := annotated(long, convert)).write_h5ad(path := tmp_path / "t.h5ad")
    monkeypatch.setattr(anndata.AnnData, "to_memory", lambda *_: pytest.fail("all of it was loaded"))
    backed, file = anndata.read_h5ad(path, backed="r"), h5py.File(path)
    stored = file["X"] if convert is np.asarray else anndata.io.sparse_dataset(file["X"])
    for table in backed, anndata.experimental.read_lazy(path), anndata.AnnData(stored, whole.obs, whole.var):
        data = read(table, "control", None, "condition")
        assert np.array_equal(np.concatenate(data.values)[data.order], long.iloc[:, :3])
        assert np.array_equal(new_rows(table, data.columns).values[:], long.iloc[:, :3])
    assert backed.file.is_open
    assert np.array_equal(new_rows(stored, data.columns).values[:], long.iloc[:, :3])


def test_groups_of_twenty_rows_are_kept_and_the_summary_lists_the_others(rng, hasty, tmp_path):
    sizes = {"control": 200, **dict.fromkeys(range(22), 20), "rare": 19}
    table = pd.DataFrame(rng.poisson(np.exp(rng.normal(size=12)), (sum(sizes.values()), 12)))
    table["guide"] = np.repeat(np.array(list(sizes), object), list(sizes.values()))
    with pytest.warns(UserWarning, match="fewer than 20 rows: 'rare'"):
        hasty(table, env_column="guide", observational="control", counts=True).save(tmp_path / "fit")
    post = pyro_crl.load(tmp_path / "fit")
    assert post.environments == list(sizes)[:-1] and "Left out, having too few rows: rare" in post.summary()


def test_a_small_environment_is_refused_only_if_the_latents_are_too_many_for_it(hasty):
    targets = np.vstack([np.zeros(2), np.tile(np.eye(2), (6, 1))])
    few = pyro_crl.simulate(n_columns=12, rows=100, targets=targets, mixing="linear").envs
    assert len(hasty(few | {1: few[1][:20]}).latent_names) == 2
    many = pyro_crl.simulate(12, rows=100, mixing="linear").envs
    with pytest.raises(ValueError, match="12 latents or more.*at least 22 rows.*fewer in 1. Leave"):
        hasty(many | {1: many[1][:20]})


def relabelled(long, first, second):
    labels = long.condition.replace({"drug": first, "heat": second})
    return read(long.assign(condition=labels), "control", ["u", "v"], "condition")


@pytest.mark.parametrize(
    "labels",
    [
        ("drug", "Drug"),
        ("drug", "drug "),
        ("drug", "drug."),
        ("drug a", "drug_a"),
        ("wild-type", "wild\u00a0type"),
        ("10 \u00b5M", "10\u03bcM"),
        ("s\u00e9rum", "se\u0301rum"),
        ("10", "10.0"),
        ("0.5", "0,50"),
        ("10 µM", "10 uM"),
        ("drug–a", "drug.a"),
        (1, "1"),
    ],
)
def test_two_spellings_of_a_label_are_refused(labels, long):
    with pytest.raises(ValueError, match="'condition' has the labels.*spell them alike"):
        relabelled(long, *labels)


@pytest.mark.parametrize(
    "labels", [("CD4+", "CD4-"), ("t-1", "t1"), ("g1_1", "g11"), ("1.5", "15"), ("007", "7"), ("1.05", "15")]
)
def test_labels_that_only_look_alike_are_kept_apart(labels, long):
    assert set(relabelled(long, *labels).names) == {"control", *labels}
