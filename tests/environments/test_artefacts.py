import numpy as np
import pandas as pd
import pytest

from pyro_crl._environments.artefacts.copies import copies
from pyro_crl._environments.artefacts.counters import refuse_clocks, refuse_numbering
from pyro_crl._environments.artefacts.summaries import refuse_summaries
from pyro_crl._environments.knowledge import read_knowledge
from pyro_crl._environments.limits import check_limits
from pyro_crl._environments.read import read


@pytest.fixture
def envs(rng):
    return [pd.DataFrame(rng.normal(3, 2, size=(192, 2)), columns=["u", "v"]) for _ in range(3)]


def checked(envs, columns=None, env_column=None):
    data = read(envs, 0, columns, env_column)
    check_limits(data, read_knowledge(data, None, 1, None, None, None), 50, 20)
    return data


def long(envs):
    return pd.concat([x.assign(condition=e) for e, x in enumerate(envs)], ignore_index=True)


@pytest.mark.parametrize(
    "numbers",
    [
        np.arange(192),
        np.arange(192) % 96 + 1,
        np.arange(192) * 10 + 5000,
        np.arange(192) / 10,
        np.arange(192) % 12 + 1,
        np.delete(np.arange(240), np.arange(0, 240, 5)),
        np.tile((np.arange(1, 9)[:, None] * 100 + np.arange(1, 13)).ravel(), 2),
    ],
    ids=[
        "rows",
        "wells",
        "steps of ten",
        "times",
        "columns of a plate",
        "some deleted",
        "rows and columns of a plate",
    ],
)
def test_shuffled_numbering_is_refused_unless_it_is_chosen(numbers, envs, rng):
    numbered = [x.assign(well=rng.permutation(numbers)) for x in envs]
    with pytest.raises(ValueError, match="0 has column 'well'.*rows or wells.*columns="):
        checked(numbered)
    assert checked(numbered, ["u", "well"]).columns.fitted == ("u", "well")


def test_numbering_that_runs_through_all_environments_is_refused(envs, rng):
    with pytest.raises(ValueError, match="table has column 'row'"):
        checked(
            long([*envs, *(x + 1 for x in envs)]).assign(row=rng.permutation(1152)), env_column="condition"
        )


@pytest.mark.parametrize(
    ("names", "decimals"),
    [
        *((names, 2) for names in (["mean", "sum"], ["mean", "std"], ["sum"], ["count"], ["min", "max"])),
        *((names, 5) for names in (["mean"], ["std"], ["median"], ["sem"], ["var"])),
    ],
)
def test_summary_rows_are_refused(names, decimals, envs):
    envs[1] = pd.concat([envs[1], envs[1].agg(names)], ignore_index=True).round(decimals)
    with pytest.raises(ValueError, match=r"1 has the .* of its other rows as row 19[34] .*'u'.*Delete"):
        checked(envs, ["u", "v"])


@pytest.mark.parametrize("period", [3, 96])
def test_a_counter_that_starts_again_is_a_clock(period, envs):
    with pytest.raises(ValueError, match="'replicate'.*clock"):
        checked([x.assign(replicate=np.arange(192) % period) for x in envs])


def test_a_labelled_summary_is_refused_anywhere_but_a_category_is_not(envs):
    names = [f"s{row}" for row in range(192)]
    names[95] = "Std. Dev."
    for table in envs[1].set_axis(names), envs[1].assign(id=names)[["id", "u", "v"]]:
        with pytest.raises(ValueError, match="1 has the label 'Std. Dev.' on row 96"):
            checked([envs[0], table, envs[2]], ["u", "v"])
    assert len(checked([x.set_axis(["total", "nuclear"] * 96) for x in envs]).values) == 3


def test_summaries_are_found_on_top_of_integers_and_below_a_long_table(envs):
    counts = (envs[0] * 10).round()
    with pytest.raises(ValueError, match="mean of its other rows as row 1 of"):
        checked([pd.concat([counts.agg(["mean"]).round(4), counts], ignore_index=True), *envs[1:]])
    table = pd.concat([long(envs), long(envs).agg(["mean"]).assign(condition=2)], ignore_index=True)
    with pytest.raises(ValueError, match="table has the mean of its other rows as row 577"):
        checked(table, env_column="condition")


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: pd.concat([x[:100]] * 10),
        lambda x: x.loc[x.index.repeat(2)].round(2),
        lambda x: pd.concat([x, x[:20]]),
        lambda x: pd.concat([x, x[40:70]]).round(1),
        lambda x: pd.concat([x, 0 * x[:30]]),
        lambda x: x.sample(frac=1, replace=True, random_state=0),
    ],
    ids=["tiled", "held and rounded", "pasted twice", "pasted and coarse", "padded", "resampled"],
)
def test_copied_rows_are_refused(copy, envs):
    with pytest.raises(ValueError, match="2 has .* rows that are copies.*'u', 'v'.*Delete the duplicates"):
        checked([*envs[:2], copy(envs[2])], ["u", "v"])


def test_copies_of_many_counts_and_rows_that_two_environments_share_are_refused(envs, rng):
    assert len(copies(np.tile(rng.poisson(2, (100, 20)), (10, 1)))) == 900
    with pytest.raises(ValueError, match="50 rows are copies.*environments 0, 2"):
        checked([*envs[:2], pd.concat([envs[2], envs[0][:50]])])


LAWS = {
    "small counts": lambda rng, z: rng.poisson(np.exp(z)),
    "rare counts": lambda rng, z: rng.poisson(np.exp(z / 2 - 3)),
    "logarithms of counts": lambda rng, z: np.log1p(rng.poisson(np.exp(z))),
    "normalised counts": lambda rng, z: np.log1p(
        1e4 * (k := rng.poisson(np.exp(z - 1))) / (1 + k.sum(1)[:, None])
    ),
    "two decimals": lambda rng, z: z.round(2),
    "coarse": lambda rng, z: (2 * z).round(),
    "one decimal": lambda rng, z: z.round(1),
    "saturated": lambda rng, z: (3 * z).clip(-1, 1),
    "uniform": lambda rng, z: rng.integers(0, 86, z.shape),
    "standardised": lambda rng, z: (z - z.mean(0)) / z.std(0),
}


@pytest.mark.parametrize("law", LAWS)
def test_independent_rows_are_no_artefacts(law, rng):
    for rows, d, n in [(20, 2, 2), (100, 2, 1), (100, 3, 2), (300, 30, 2), (3000, 2, 2), (3000, 6, 3)] * 5:
        mixing = rng.normal(size=(n, d))
        x = LAWS[law](rng, rng.normal(size=(rows, n)) @ (mixing / np.linalg.norm(mixing, axis=0))).astype(
            float
        )
        refuse_clocks(x, range(d), "x")
        refuse_numbering(x, range(d), "x")
        refuse_summaries(x, range(d), "x")
        assert not len(copies(x))
