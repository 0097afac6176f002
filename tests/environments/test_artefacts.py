import numpy as np
import pandas as pd
import pytest

from pyro_crl._environments.artefacts.copies import copies
from pyro_crl._environments.artefacts.counters import refuse_clocks, refuse_numbering
from pyro_crl._environments.knowledge import read_knowledge
from pyro_crl._environments.limits import check_limits
from pyro_crl._environments.read import read


@pytest.fixture
def envs(rng):
    return [pd.DataFrame(rng.normal(3, 2, size=(192, 2)), columns=["u", "v"]) for _ in range(3)]


def checked(envs, columns=None, env_column=None, allow_duplicates=False):
    data = read(envs, 0, columns, env_column)
    check_limits(data, read_knowledge(data, None, 1, None, None, None), 50, 20, allow_duplicates)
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


def test_a_row_is_never_refused_for_its_values(envs):
    envs[1] = pd.concat([envs[1], envs[1].agg(["mean", "sum", "min", "max"])], ignore_index=True)
    assert len(checked(envs).values[1]) == 196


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
    envs[2] = copy(envs[2])
    with pytest.raises(
        ValueError, match="2 has .* rows that are copies.*'u', 'v'.*Delete.*allow_duplicates=True"
    ):
        checked(envs, ["u", "v"])
    assert len(checked(envs, ["u", "v"], allow_duplicates=True).values[2]) == len(envs[2])


def test_copies_of_many_counts_and_rows_that_two_environments_share_are_refused(envs, rng):
    assert len(copies(np.tile(rng.poisson(2, (100, 20)), (10, 1)))) == 900
    with pytest.raises(ValueError, match="50 rows are copies.*environments 0, 2.*allow_duplicates=True"):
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
        assert not len(copies(x))


def guess_all(tables):
    """Raises if any guess takes these environments for artefacts."""
    joined = np.concatenate(tables)
    for x in tables:
        refuse_clocks(x, range(x.shape[1]), "x")
    for x in *tables, joined:
        refuse_numbering(x, range(x.shape[1]), "x")
        assert not len(copies(x))


def coarse_tables(rng, kind):
    """Environments of shallow counts, coarse integers or 0/1 columns, of random sizes."""
    d, count, n = (
        rng.choice([2, 3, 4, 6, 10, 16, 30, 60, 120]),
        rng.choice([2, 3, 5, 10, 40]),
        rng.integers(1, 4),
    )
    mixing, base = rng.normal(size=(n, d)) * rng.choice([0, 0.3, 1]), rng.normal(size=d)
    noise, scale = rng.choice([0, 0.3, 1]) if mixing.any() else 1, rng.choice([0.5, 1, 2, 5])
    for rows in np.exp(rng.uniform(np.log(20), np.log(12_000 / count), count)).astype(int) + 1:
        z = (rng.normal(size=(rows, n)) + rng.normal(size=n)) @ mixing
        blurred = z + noise * rng.normal(size=z.shape)
        if kind == "counts":
            yield (
                rng.poisson(scale**2 / 10 * np.exp(base + z.clip(-5, 5)) * rng.lognormal(0, 0.6, (rows, 1)))
                * 1.0
            )
        else:
            yield (scale * blurred).round() if kind == "integers" else (blurred + base > 0) * 1.0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["counts", "integers", "flags"])
def test_no_guess_fires_on_coarse_tables(kind):
    for seed in range(700):
        guess_all(list(coarse_tables(np.random.default_rng(seed), kind)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "group", "others"),
    [
        ("papalexi", "guide", ["target", "replicate"]),
        ("tapseq", "guide", ["cell", "target", "batch"]),
        ("gasperini", "guides", ["batch", "total"]),
        ("bbbc021", "moa", ["treatment", "compound", "concentration", "plate", "well"]),
    ],
)
def test_no_guess_fires_on_a_measured_screen(name, group, others, data_folder, rng):
    table = pd.read_csv(data_folder / f"screens/{name}.csv.gz").drop(columns=others)
    tables = [x.drop(columns=group).to_numpy(float) for _, x in table.groupby(group) if len(x) >= 20]
    guess_all(tables)
    guess_all([rng.permutation(x) for x in tables])
