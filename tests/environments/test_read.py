from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import pyro_crl
from pyro_crl._environments.knowledge import read_knowledge
from pyro_crl._environments.limits import check_limits
from pyro_crl._environments.new_rows import new_rows
from pyro_crl._environments.read import read

NAMED = {"a": "A", "b": "B"}


@pytest.fixture
def envs(rng):
    return {name: pd.DataFrame(rng.normal(size=(60, 2)), columns=["u", "v"]) for name in (0, "a", "b")}


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int32),
        lambda x: x.astype(">f8"),
        lambda x: pd.DataFrame(x).astype("category"),
        lambda x: x.tolist(),
        lambda x: x.astype(object),
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
        lambda x: pd.DataFrame(x).astype("Int64"),
        lambda x: pd.DataFrame(x)[[1, 0]],
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
    ],
)
def test_any_kind_of_table_gives_the_same_numbers(convert, rng):
    tables = rng.integers(-100, 100, (3, 30, 2)).astype(float)
    data = read([tables[0], convert(tables[1]), tables[2]], 0, None)
    assert np.array_equal(data.values, tables) and data.names == (0, 1, 2)


def test_environments_and_columns_go_by_name(rng):
    tables = rng.normal(size=(3, 30, 4))
    data = read(dict(zip(np.array([2, 1, 0]), tables, strict=True)), 0, np.array([3, 1]))
    assert data.observational == 2
    assert np.array_equal(data.values, tables[..., [3, 1]])
    assert np.array_equal(new_rows(tables[0], data.columns).values[:], data.values[0])
    assert np.array_equal(new_rows(data.values[0], data.columns).values[:], data.values[0])


def test_labels_are_dropped_with_a_warning(envs):
    labelled = {name: x.assign(tag=str(name), dose=e) for e, (name, x) in enumerate(envs.items())}
    with pytest.warns(UserWarning, match="labels.*'tag', 'dose'"):
        data = read(labelled, 0, None)
    assert data.columns.fitted == ("u", "v")
    assert np.array_equal(new_rows(labelled["a"], data.columns).values[:], envs["a"])


def test_a_label_may_be_blank_in_the_control(envs):
    labelled = {name: x.assign(drug=name or None, dose=2.0 if name else np.nan) for name, x in envs.items()}
    with pytest.warns(UserWarning, match="labels.*'drug', 'dose'"):
        assert read(labelled, 0, None).columns.fitted == ("u", "v")


def test_arrow_tables_are_matched_by_name(envs):
    swapped = pa.Table.from_pandas(envs["a"][["v", "u"]])
    data = read({**envs, "a": swapped}, 0, None)
    assert np.array_equal(data.values[1], envs["a"])
    assert np.array_equal(new_rows(swapped, data.columns).values[:], envs["a"])


def test_an_array_is_refused_if_its_order_is_ambiguous(envs):
    with pytest.raises(ValueError, match="no column names.*DataFrame"):
        new_rows(envs["a"].to_numpy(), read(envs, 0, ["v", "u"]).columns)


def test_a_column_given_twice_counts_once(envs):
    assert read({name: x[["u", "v", "u"]] for name, x in envs.items()}, 0, None).columns.fitted == ("u", "v")


def test_names_may_repeat_outside_the_chosen_columns(envs):
    wider = {name: pd.concat([x, (x + 1).set_axis(["note"] * 2, axis=1)], axis=1) for name, x in envs.items()}
    long = pd.concat(x.assign(condition=name) for name, x in wider.items())
    for data in read(wider, 0, ["v", "u"]), read(long, 0, ["v", "u"], "condition"):
        for x in (
            data.values[1],
            new_rows(wider["a"], data.columns).values,
            new_rows(wider["a"].to_numpy(), data.columns).values,
        ):
            assert np.array_equal(x, envs["a"][["v", "u"]])


def test_only_the_chosen_columns_of_a_sparse_matrix_count(rng):
    tables = rng.normal(size=(3, 30, 2))
    wide = [scipy.sparse.hstack([scipy.sparse.csr_array((30, 20_000)), x]) for x in tables]
    data = read(wide, 0, [20_001, 20_000])
    assert np.array_equal(data.values, tables[..., ::-1])
    assert np.array_equal(new_rows(wide[1], data.columns).values[:], data.values[1])
    assert np.array_equal(
        new_rows(scipy.sparse.csr_array(data.values[1]), data.columns).values[:], data.values[1]
    )
    with pytest.raises(ValueError, match="20,002 columns"):
        read(wide, 0, None)


def test_a_named_clock_is_a_measurement_and_unnamed_text_is_ignored(envs):
    timed = {name: x.assign(t=np.arange(60), note=list("ab") * 30) for name, x in envs.items()}
    assert read(timed, 0, ["t", "u"]).columns.fitted == ("t", "u")


def test_a_wild_value_does_not_make_an_environment_look_flat(envs):
    envs["a"].iloc[3] = 1e30
    data = read(envs, 0, None)
    assert check_limits(data, read_knowledge(data, 2, 1, None, None, None), 50, 20) == 2
    assert data.values[1][3, 0] == 1e30


def changed(envs, **columns):
    return {**envs, "a": envs["a"].assign(**columns)}


def everywhere(envs, **columns):
    return {name: x.assign(**columns) for name, x in envs.items()}


def at_row_7(value):
    return lambda x: x.v.astype(type(value) if isinstance(value, float) else object).mask(x.index == 7, value)


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda e: changed(e, v=at_row_7(np.inf)), {}, "'a' has infinite.*1 in column 'v'.*Drop"),
        (lambda e: changed(e, v=at_row_7("n/a")), {}, "'a'.*column 'v'.*'n/a'.*Convert"),
        (lambda e: changed(e, v=lambda x: x.v * 1j), {}, "'a'.*column 'v'.*not real"),
        (lambda e: everywhere(e, w=np.nan), {}, "All values are missing in column 'w'"),
        (lambda e: everywhere(e, t=pd.date_range("2020", periods=60)), {}, "column 't'.*columns="),
        (lambda e: everywhere(e, t=np.arange(60) // 4), {}, "0 has column 't'.*clock.*columns="),
        (lambda e: changed(e, v=lambda x: x.index + x.u), {}, "'a' has column 'v'.*clock"),
        (lambda e: everywhere(e, t=-np.arange(60)), {}, "0 has column 't'.*clock"),
        (lambda e: changed(e, v=at_row_7(1e308)), {}, "'a' has huge.*1 in column 'v'"),
        (lambda e: {**e, "b": e["a"]}, {}, "'a' and 'b' hold the same rows"),
        (lambda e: list(e.items()), {}, r"pairs.*dict\("),
        (dict, {"columns": [True, False]}, "booleans"),
        (lambda e: changed(e, w=1.0), {}, "'a' has column 'w'.*lacks.*same columns"),
        (lambda e: {**e, "b": e["b"][["u"]]}, {}, "'b' has no column 'v'.*same columns"),
        (lambda e: {**e, "b": e["b"].set_axis(["u", "u"], axis=1)}, {}, "'b'.*share the name 'u'.*Rename"),
        (lambda e: {**e, "b": e["b"][:19]}, {}, "'b' has 19 rows.*at least 20"),
        (lambda e: {**e, "b": np.zeros(60)}, {}, r"'b' has the shape \(60,\)"),
        (lambda e: {**e, "b": [[1, 2], [3]]}, {}, "'b' has rows of unequal length"),
        (lambda e: {**e, Path("c"): e["b"]}, {}, "Rename it"),
        (lambda e: changed(e, v=1.0), {}, "'a' varies in fewer.*constant: 'v'"),
        (
            lambda e: everywhere(e, v=lambda x: 3 * x.u + 1),
            {"n_latents": 2},
            "0 varies in fewer.*linearly related",
        ),
        (lambda e: {0: e[0]}, {}, "only environment 0"),
        (lambda e: [], {}, "no environment"),
        (lambda e: e[0], {}, "single DataFrame"),
        (lambda e: e[0].to_numpy(), {}, "single ndarray"),
        (lambda e: [e[0]] * 2001, {}, "2,001 environments.*at most 2,000"),
        (dict, {"n_latents": 51}, "51 latents.*at most 50"),
        (
            dict,
            {"n_latents": 21, "mechanisms": "flow"},
            "21 latents.*at most 20 with counts, noise or curved",
        ),
        (dict, {"n_latents": 3}, "at least 3 are needed"),
        (lambda e: {"x": e[0], "y": e["a"]}, {}, "named 0.*observational=.*'x', 'y'"),
        (dict, {"observational": 1}, "No environment is named 1"),
        (dict, {"n_latents": 0}, "n_latents=0.*from 1 up"),
        (dict, {"columns": ["u", "w"]}, "0 has no column 'w'"),
        (dict, {"columns": "u"}, "not a list"),
        (dict, {"columns": []}, "at least 1 are needed"),
        (dict, {"mechanisms": "neural"}, "'auto', 'linear', 'location_scale', 'flow'"),
        (dict, {"noise": 0.3}, "'auto', True or False"),
        (dict, {"interventions": "hard"}, "'perfect' or 'soft'"),
        (dict, {"max_targets": 3}, "1 or 2"),
        (dict, {"pairs": ("a", "b")}, r"pairs has 'a'.*\(environment, environment\)"),
        (dict, {"pairs": [("a", "c")]}, "'c', which is no environment"),
        (dict, {"pairs": [(0, "a")]}, "observational=None"),
        (dict, {"pairs": [("a", "b")], "targets": {"a": "A", "b": "B"}}, "Use one name, or drop the pair"),
        (dict, {"targets": ["a"]}, "Pass a dict"),
        (dict, {"targets": {"c": "C"}}, "'c', which is no environment"),
        (dict, {"targets": {0: "A"}}, "observational environment 0"),
        (dict, {"targets": {"a": ["A", "B"]}}, "one latent's name"),
        (dict, {"targets": {"a": None, "b": None}}, "no environment has an intervention"),
        (dict, {"targets": {"a": "A", "b": "B"}, "n_latents": 1}, "names 2 latents.*Raise n_latents"),
        (dict, {"edge_prior": 1.5}, "a probability"),
        (dict, {"targets": {"a": "A"}, "edge_prior": {("A", "b"): 0}}, "has 'b', but targets names 'A'"),
        (dict, {"targets": NAMED, "edge_prior": {("A", "B"): 2}}, "from 0 to 1"),
        (dict, {"targets": NAMED, "edge_prior": {("A", "A"): 0}}, "two different latents"),
        (dict, {"targets": NAMED, "edge_prior": {("A", "B"): 1, ("B", "A"): 1}}, "requires the cycle"),
        (dict, {"effort": "fast"}, "'quick', 'default' or 'thorough'"),
        (dict, {"seed": 0.5}, "whole number"),
        (dict, {"n_jobs": 0}, "number of processes"),
        (dict, {"device": "gpu"}, "not a device"),
        (dict, {"device": "cuda:99"}, "of this machine"),
    ],
)
def test_bad_input_is_refused_before_any_fit(spoil, arguments, message, envs, monkeypatch):
    monkeypatch.setattr("pyro_crl._infer.fit", lambda *_: pytest.fail("the fit started"))
    with pytest.raises(ValueError, match=message):
        pyro_crl.infer(spoil(envs), **arguments)
