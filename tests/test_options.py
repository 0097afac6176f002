"""Every pair of options takes effect together, or is refused by name."""

from itertools import combinations, product

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_crl

pytestmark = pytest.mark.filterwarnings("ignore:Failed")

TARGETS = np.array([-1, 0, 0, 1])[:, None] == np.arange(2)
LAWS = {
    "normal": "Measurement noise: modelled",
    "censored": "fitted as censored: x0",
    "counts": "negative binomial",
    "own law": "by Logistic",
}
OPTIONS = {"covariates", "replicates", "gaps", "pairs", "soft", "own mechanism", "own model"}
# A law, the number of columns, and the options that are given with them.
FITTED = [
    *((law, 30, OPTIONS) for law in ("normal", "censored", "counts")),
    ("censored", 6, OPTIONS - {"replicates"}),
    ("own law", 6, OPTIONS - {"replicates", "covariates"}),
]
REFUSED = [("own law", "covariates"), ("own law", "replicates")]


class Logistic(pyro_crl.Noise):
    def log_prob(self, x, signal, scale):
        return dist.Logistic(signal, scale).log_prob(x)

    def sample(self, signal, scale):
        return dist.Logistic(signal, scale).sample()


class Saturating(pyro_crl.Mechanism):
    def shapes(self, n):
        return {"gain": (n,)}

    def law(self, parents, gain):
        return dist.Normal((gain * parents.tanh()).sum(-1), 1)


class Skewed(pyro_crl.Model):
    def shared_sites(self):
        prior = dist.Normal(0.0, 0.5).expand(self.graphs.shape[-1:]).to_event(1)
        return super().shared_sites() | {"skew": pyro.sample("skew", prior)}

    def noise_law(self, sites):
        return dist.SoftAsymmetricLaplace(0.0, 0.5, sites["skew"].exp())


def case(law, columns, options):
    """A long table, and the arguments of ``infer``."""
    table = pyro_crl.simulate(
        targets=TARGETS,
        rows=150,
        n_columns=columns,
        intervened_means=4,
        mixing="linear",
        batches=1 + ("covariates" in options),
        replicates=1 + ("replicates" in options),
        missing=0.05 * ("gaps" in options),
        **{"depth": 2000} if law == "counts" else {"measurement_noise": 0.3},
    ).to_frame()
    if law == "censored":
        table["x0"] = table.x0.clip(upper=table.x0.quantile(0.7))
    arguments = {
        "covariates": {"covariates": ["batch"]},
        "replicates": {"replicates": "replicate"},
        "pairs": {"pairs": [(1, 2)]},
        "soft": {"interventions": "soft"},
        "own mechanism": {"mechanisms": Saturating},
        "own model": {"model": Skewed},
    }
    given = {"env_column": "environment", "n_latents": 2, "counts": law == "counts"}
    given["noise"] = Logistic() if law == "own law" else True
    return table, given | {key: x for name in options for key, x in arguments.get(name, {}).items()}


def test_the_cases_have_every_pair():
    tried = {frozenset(pair) for law, _, options in FITTED for pair in combinations({law, *options}, 2)}
    wanted = {*map(frozenset, [*product(LAWS, OPTIONS), *combinations(OPTIONS, 2)])}
    assert wanted - tried == set(map(frozenset, REFUSED))


@pytest.mark.slow
@pytest.mark.parametrize(("law", "columns", "options"), FITTED, ids=[f"{a}, {d}" for a, d, _ in FITTED])
def test_options_take_effect_together(law, columns, options, hasty, tmp_path):
    table, given = case(law, columns, options)
    hasty(table, **given).save(tmp_path / "fit")
    own = {"noise": given["noise"]} if law == "own law" else {}
    post = pyro_crl.load(tmp_path / "fit", model=Skewed, mechanisms=Saturating, **own)
    summary, rows = " ".join(post.summary().split()), table[table.environment == 0]

    assert LAWS[law] in summary and post.mechanisms == "Saturating"
    assert ("Replicates: 'replicate'" in summary) == ("replicates" in options)
    assert rows.isna().any(axis=None) and np.isfinite(post.log_prob(rows, 0)).all()
    assert post.target_probs[1] == pytest.approx(post.target_probs[2]) and post.target_probs[1].sum() > 0.99
    assert post.model._interventions.name == "soft"
    assert torch.count_nonzero(post.model._fitted.all()["skew"]) >= 2
    if "covariates" in options:
        swapped = rows.assign(batch=1 - rows.batch)
        assert post.log_prob(rows, 0).mean() > post.log_prob(swapped, 0).mean()
    if law == "censored":
        assert post.sample(500, seed=0)[0][:, 0].max() == pytest.approx(table.x0.max())


@pytest.mark.parametrize(("law", "option"), REFUSED)
def test_the_other_pairs_are_refused_by_name(law, option, hasty):
    table, given = case(law, 30, {option})
    with pytest.raises(ValueError, match=f"(?=.*{option}=)(?=.*noise=)"):
        hasty(table, **given)
