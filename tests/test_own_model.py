"""Subclasses of the model that change a prior or add a site."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.transforms import AffineTransform
from scipy.stats import skew

import pyro_crl
from pyro_crl import Model, simulate
from pyro_crl._inference.laplace.approximation import Approximation
from pyro_crl._inference.laplace.noisy import with_errors
from pyro_crl._inference.traces import prior_sites


def with_prior(site, law):
    class Changed(Model):
        def prior(self, name, default):
            return law(default) if name == site else super().prior(name, default)

    return Changed


def system(kind):
    weight = {"weak": 0.12, "curved": 0, "confounded": 0}.get(kind, 1)
    truth = simulate(
        rows=800,
        weights=[[0, weight], [0, 0]],
        targets=np.eye(3, 2, -1),
        intervened_means=3,
        noise_scales=1,
        seed=1,
    )
    z = np.stack(list(truth.latents.values()))
    if kind == "curved":
        z[:2, :, 1] += 2 * np.cos(z[:2, :, 0])
    if kind == "confounded":
        z[0] = z[0] @ np.linalg.cholesky([[1, 0.6], [0.6, 1]]).T
    if kind == "escaping":
        z[1:, :250] = np.random.default_rng(0).normal(size=(2, 250, 2)) @ [[1, 1], [0, 1]]
    return replace(truth, latents=dict(enumerate(z)))


def mean_of(site, *place):
    return lambda found, _: found.laplace.mean(found.best)[site][place].item()


def link(found, graphs_of):
    return graphs_of(found).edges.sum().item()


def precision(found, _):
    """Of the weight of the first latent on the second."""
    return found.likelihoods.precision[found.evidence.argmax(), 2, 2].item()


def terms(found, _):
    return found.probable.sum().item()


def drift(found, _):
    """The largest factor by which a latent widens the drift."""
    return found.best.values["drift_precision"].rsqrt().max().item()


def only(k):
    return lambda default: dist.Categorical(logits=1000.0 * (torch.arange(len(default.probs)) == k))


# For each site: a system, another prior, a figure of the posterior, and how its new value relates to its old one.
CHANGES = [
    ("coefficients", "weak", lambda _: dist.Normal(0.0, 20.0), link, lambda new, old: new < old / 3),
    ("coefficients", "strong", lambda _: dist.Laplace(0.0, 0.001), link, lambda new, old: new < 0.9 < old),
    ("curves", "curved", lambda _: dist.Normal(0.0, 0.001), terms, lambda new, old: new == 0 < old),
    (
        "weight_drift",
        "strong",
        lambda _: dist.Normal(0.0, 3.0),
        link,
        lambda new, old: new < 0.6 < 0.99 < old,
    ),
    ("curve_drift", "curved", lambda _: dist.Normal(0.0, 30.0), terms, lambda new, old: new == 0 < old),
    (
        "unmixing",
        "strong",
        lambda own: dist.Normal(own.loc, 0.001),
        precision,
        lambda new, old: new > 1.1 * old,
    ),
    ("residual", "strong", lambda _: dist.Normal(0.0, 0.0001), precision, lambda new, old: new > 1.2 * old),
    ("drift", "strong", lambda _: dist.Normal(0.0, 0.5), precision, lambda new, old: new < old / 5),
    ("drift_scale", "strong", only(4), precision, lambda new, old: new < old / 2),
    ("drift_precision", "strong", lambda _: dist.Gamma(1e3, 1e6), precision, lambda new, old: new < old / 2),
    ("confounding", "confounded", lambda _: dist.Normal(0.0, 0.001), drift, lambda new, old: new > 5 * old),
    ("offset_scale", "strong", only(2), precision, lambda new, old: new < 0.9 * old),
    (
        "any_escapes",
        "escaping",
        lambda _: dist.Bernoulli(logits=-1e5),
        lambda found, _: "escapes" in found.best.values,
        lambda new, old: old and not new,
    ),
]
# A narrow prior must hold the site at its centre, where the library's leaves it elsewhere.
PINNED = [
    ("intervened_mean", "strong", dist.Normal(2.5, 0.001), (1, 0, 0)),
    ("intervened_precision", "strong", dist.Gamma(2e6, 1e6), (1, 0, 0)),
    ("offsets", "strong", dist.Normal(0.3, 0.001), (1, 0, 0)),
    ("outliers", "strong", dist.Normal(-3.0, 0.001), ()),
    ("tails", "strong", dist.Normal(1.0, 0.001), (0,)),
    ("escapes", "escaping", dist.Normal(-2.0, 0.001), (1, 0)),
]
CHANGES += [
    (
        site,
        kind,
        lambda _, law=law: law,
        mean_of(site, *place),
        lambda new, old, at=law.mean: abs(new - at) < 0.02 < 0.2 < abs(old - at),
    )
    for site, kind, law, place in PINNED
]


@pytest.mark.parametrize(
    ("site", "kind", "law", "figure", "holds"), CHANGES, ids=[each[0] for each in CHANGES]
)
def test_another_prior_moves_the_posterior_as_it_should(
    site, kind, law, figure, holds, approximated, graphs_of
):
    mechanisms = "location_scale" if kind == "curved" else "linear"
    new, old = (
        figure(approximated(system(kind), mechanisms, model), graphs_of)
        for model in (with_prior(site, law), Model)
    )
    assert holds(new, old), (new, old)


def test_a_wider_prior_on_the_codes_error_leaves_a_weight_in_more_doubt(unmixed, unvalidated):
    found = []
    for scale in (0.001, 0.3):
        mode, codes = unmixed(
            system("strong"), model=with_prior("code_error", lambda own, s=scale: dist.Normal(own.loc, s))
        )
        found.append(
            precision(Approximation.of(with_errors(mode, codes, 0.3 * torch.eye(2).double()).climbed()), None)
        )
    assert found[1] < 0.9 * found[0]


def test_a_narrower_prior_on_the_flow_straightens_it(truth):
    posts = (
        pyro_crl.infer(truth.envs, model=model, mechanisms="linear", effort="quick", progress=False)
        for model in (with_prior("flow", lambda _: dist.Normal(0.0, 0.01)), Model)
    )
    new, old = (post.model._observation.mixing.flow.penalty().item() for post in posts)
    assert new < old / 2


def test_the_priors_of_the_targets_and_of_the_graph_are_the_subclasss(truth, hasty):
    class Credulous(Model):
        edge_prior = 0.9

        def prior(self, name, default):
            if name == "target":
                return dist.Categorical(logits=default.logits + 1000 * self.targets.any(-1))
            return default

    envs = [truth.envs[0][:700], truth.envs[1], truth.envs[2], truth.envs[0][700:]]
    new, old = (hasty(envs, n_latents=2, model=model) for model in (Credulous, Model))
    assert old.target_probs[3].sum() < 0.2 and new.target_probs[3].sum() > 0.99
    assert (new.links().prior[0], old.links().prior[0]) == pytest.approx((0.9, 0.5))


def test_the_prior_of_the_precisions_is_the_subclasss_where_the_latents_have_units():
    model = with_prior("precision", lambda _: dist.Gamma(1e6, 1e4))(1, mixing="identity")
    assert model(rows=2000)[0].std().item() == pytest.approx(0.1, rel=0.1)


def test_every_site_has_such_a_test(unmixed, unvalidated):
    mode, codes = unmixed(system("strong"))
    laplace = with_errors(
        replace(mode, values=mode.values | {"escapes": torch.zeros(3, 1)}), codes, torch.eye(2).double()
    )
    others = {"code_error", "flow", "target", "graph", "precision"}
    assert (
        prior_sites(laplace.saturated.model, laplace.values).keys() == {each[0] for each in CHANGES} | others
    )


class Widening(Model):
    """Each experiment widens all noise terms by a factor of its own, and the factors have an unknown spread."""

    def shared_sites(self):
        return super().shared_sites() | {"spread": pyro.sample("spread", dist.HalfNormal(1.0))}

    def environment_sites(self, sites, targeted):
        width = pyro.sample("width", dist.LogNormal(0.0, sites["spread"]))
        return super().environment_sites(sites, targeted) | {"width": width}

    def noise_transforms(self, sites, targeted):
        factor = torch.where(sites["environments"][:, None] > 0, sites["width"], 1.0)
        return [*super().noise_transforms(sites, targeted), AffineTransform(0.0, factor[..., None])]


def test_a_site_of_each_environment_takes_over_from_the_drift(approximated):
    z = (
        np.random.default_rng(0).normal(size=(3, 2000, 2)) * [[[1]], [[1.6]], [[0.6]]]
        + 3 * np.eye(3, 2, -1)[:, None]
    )
    truth = pyro_crl.Simulation({}, dict(enumerate(z)), np.zeros((2, 2)), np.eye(3, 2, -1, dtype=bool))
    new, old = (approximated(truth, model=model) for model in (Widening, Model))
    assert new.laplace.mean(new.best)["width"][1:, 0].tolist() == pytest.approx([1.6, 0.6], rel=0.2)
    assert 0.3 < new.best.values["spread"] < 1
    assert new.best.values["drift_scale"] == 0 < old.best.values["drift_scale"]


class Skewed(Model):
    def shared_sites(self):
        n = self.graphs.shape[-1]
        return super().shared_sites() | {
            "skew": pyro.sample("skew", dist.Normal(0.0, 0.5).expand([n]).to_event(1))
        }

    def noise_law(self, sites):
        return dist.SoftAsymmetricLaplace(0.0, 0.5, sites["skew"].exp())


@pytest.fixture(scope="module")
def skewed():
    law = dist.SoftAsymmetricLaplace(0.0, 0.5, torch.tensor([1.6, 1.0]))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        z = law.sample((3, 1500)).numpy() + 3 * np.eye(3, 2, -1)[:, None]
    envs = list(z @ [[1, 0.5], [-0.3, 1]])
    return envs, pyro_crl.infer(envs, model=Skewed, mechanisms="linear", effort="quick", progress=False)


def test_a_shared_site_is_fitted_drawn_and_used_for_new_rows(skewed):
    _, post = skewed
    draws = post.to_arviz().posterior["skew"].to_numpy().reshape(-1, 2)
    # A flow can straighten a skewed latent, so the rows determine only a part of the skew.
    assert draws[:, 0].mean() > 0.1 > draws[:, 1].mean() and (draws.std(0) > 0.01).all()
    z, real = post.sample(20_000, env=0, seed=0)[1], post.latents[0]
    assert z.mean(0) == pytest.approx(real.mean(0), abs=0.06)
    assert z.std(0) == pytest.approx(real.std(0), abs=0.06)
    # A normal law would give 0, with a standard error of 0.017.
    assert skew(z)[0] < -0.1 and skew(z) == pytest.approx(skew(real), abs=0.08)
    assert isinstance(post.model, Skewed) and post.check().ok


def test_a_file_needs_the_class_only_for_what_evaluates_the_model(skewed, post, tmp_path):
    envs, fitted = skewed
    fitted.save(tmp_path / "own")
    whole, bare = pyro_crl.load(tmp_path / "own", model=Skewed), pyro_crl.load(tmp_path / "own")
    assert whole.log_prob(envs[1], 1) == pytest.approx(fitted.log_prob(envs[1], 1))
    assert str(bare) == str(fitted) and bare.transform(envs[0]) == pytest.approx(fitted.transform(envs[0]))
    with pytest.raises(ValueError, match=r"load\(path, model=Skewed\)"):
        bare.sample(5)
    with pytest.raises(ValueError, match="class Skewed. Pass that"):
        pyro_crl.load(tmp_path / "own", model=Widening)
    post.save(tmp_path / "plain")
    with pytest.raises(ValueError, match="Leave out model="):
        pyro_crl.load(tmp_path / "plain", model=Skewed)


@pytest.mark.parametrize("kind", ["noisy", "screen"])
def test_a_subclass_fits_noisy_rows_and_screens_too(kind, hasty):
    given = (
        {"measurement_noise": 0.3, "n_columns": 8} if kind == "noisy" else {"depth": 2000, "n_columns": 40}
    )
    post = hasty(simulate(rows=200, intervened_means=3, **given).envs, model=Widening, n_latents=2)
    trace = pyro.poutine.trace(post.model).get_trace()
    assert trace.nodes["width"]["is_observed"] and trace.nodes["width"]["value"].shape == (3, 1)
    assert post.noise and np.isfinite(post.sample(5, env=1)[0]).all()


def with_site(law, use):
    class Own(Model):
        def shared_sites(self):
            return super().shared_sites() | {"own": pyro.sample("own", law)}

        def noise_law(self, sites):
            return use(sites["own"])

    return Own


class Forward(Model):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model(2), "the class itself"),
        (Forward, "overrides forward"),
        (with_prior("coefficients", lambda _: dist.Normal(1.0, 1.0)), "not symmetric"),
        (with_site(dist.Bernoulli(0.5), lambda own: dist.Normal(own[..., None], 1.0)), "discrete site 'own'"),
        (
            with_site(dist.Dirichlet(torch.ones(2)), lambda own: dist.Normal(own, 1.0)),
            "independent continuous entries",
        ),
        (
            with_site(dist.Normal(0.0, 1.0), lambda own: dist.Normal(0.0, 1.0 if own > 0 else 2.0)),
            "branch on a site's value",
        ),
        (with_site(dist.Normal(0.0, 1.0), lambda own: dist.Normal(0.0, own[..., None])), "no density"),
    ],
)
def test_a_model_that_cannot_be_fitted_is_refused_before_the_fit(model, message, truth, hasty, monkeypatch):
    monkeypatch.delattr("pyro_crl._infer.fit")
    with pytest.raises(ValueError, match=message):
        hasty(truth.envs, model=model)
