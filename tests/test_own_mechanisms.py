import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_crl
from pyro_crl._model.guide import Guide, log_density
from pyro_crl._model.own_terms import OwnTerms

FIRST = torch.zeros(1, dtype=torch.long)


class Saturating(pyro_crl.Mechanism):
    def shapes(self, n):
        return {"gain": (n,), "log_width": ()}

    def law(self, parents, gain, log_width):
        return dist.Laplace((2 * gain * parents.tanh()).sum(-1), 0.7 * log_width.exp())


@pytest.fixture
def chain():
    model = pyro_crl.Model(2, graphs=[[[0, 1], [0, 0]]], mechanisms=Saturating, mixing="identity").double()
    guide = Guide(model, model._mechanisms.guide(1, 3)).requires_grad_(False)
    for name, weights in guide._mechanisms.weights.items():
        weights += (name != "units") * 0.5 * torch.randn_like(weights)
    return model, guide


def test_the_density_is_the_documented_formula(chain, rng):
    z = rng.normal(size=(50, 2))
    w = {name: value[0].numpy() for name, value in chain[1]._mechanisms.weights.items()}
    (slope, _, b), log_sigma = w["direct"][1, 0], w["direct"][1, 1, -1]
    gain, width = w["own_gain"][1, 0, 0], 0.7 * np.exp(w["own_log_width"][:, 0, 0])
    mean = slope * z[:, 0] + b + np.exp(log_sigma) * 2 * gain * np.tanh(z[:, 0])
    child = stats.laplace.logpdf(z[:, 1], mean, np.exp(log_sigma) * width[1])
    target = stats.laplace.logpdf(
        z[:, 0], w["intervened"][1, 0, 0], np.exp(w["intervened"][1, 0, 1]) * width[0]
    )
    assert log_density(*chain, torch.tensor(z), 1, FIRST)[0].numpy() == pytest.approx(target + child)


def test_noise_terms_of_samples_are_standard_normal(chain):
    model, guide = chain
    index = FIRST[:, None]
    law = model._mechanisms.latents(
        guide._mechanisms.centre(index, index), model.graphs[index], model.targets[index, 0]
    )
    z = law.expand((1, 5000)).sample()
    noise, log_slope = law.to_noise(z, z)
    assert all(stats.kstest(column, "norm").pvalue > 0.01 for column in noise[0].T)
    torch.testing.assert_close(law.terms(z, z), log_slope + dist.Normal(0, 1).log_prob(noise))


def test_a_saved_fit_needs_the_class_only_to_evaluate_mechanisms(hasty, truth, tmp_path):
    x = truth.envs[0][:30]
    post = hasty({e: rows[:300] for e, rows in truth.envs.items()}, mechanisms=Saturating)
    post.save(path := tmp_path / "fit.safetensors")

    whole = pyro_crl.load(path, mechanisms=Saturating)
    assert np.array_equal(whole.log_prob(x, 1), post.log_prob(x, 1))
    assert whole.influence().equals(post.influence()) and whole.attribute(x).equals(post.attribute(x))
    assert np.isfinite(whole.to_arviz()["log_likelihood"]["x"]).all()

    bare = pyro_crl.load(path)
    assert bare.mechanisms == "Saturating" and str(bare) == str(post)
    assert np.array_equal(bare.transform(x), post.transform(x))
    bare.report(tmp_path / "report.html")
    with pytest.raises(ValueError, match=r"load\(path, mechanisms=Saturating\)"):
        bare.sample(5)
    bare.save(path)
    assert np.array_equal(pyro_crl.load(path, mechanisms=Saturating).log_prob(x, 1), post.log_prob(x, 1))

    for name, changes in {"Saturating": {"shapes": lambda self, n: {"gain": (n,)}}, "Other": {}}.items():
        with pytest.raises(ValueError, match="class Saturating.*Pass that class"):
            pyro_crl.load(path, mechanisms=type(name, (Saturating,), changes))


def test_a_class_is_refused_for_a_fit_that_had_none(post, tmp_path):
    post.save(tmp_path / "fit.safetensors")
    with pytest.raises(ValueError, match="Leave out mechanisms="):
        pyro_crl.load(tmp_path / "fit.safetensors", mechanisms=Saturating)


@pytest.mark.parametrize(
    ("law", "message"),
    [
        (
            lambda self, parents, gain, log_width: dist.StudentT(3, parents.sum(-1)),
            "lacks log_prob, cdf or icdf",
        ),
        (lambda self, parents, gain, log_width: dist.Normal(parents @ gain, 1), "failed on parents of shape"),
        (lambda self, parents: dist.Normal(parents.sum(-1), 1), "take those by name"),
        (lambda self, parents, gain, log_width: parents.sum(-1), "return a distribution"),
        (lambda self, parents, gain, log_width: dist.Normal(parents.sum(-1), log_width), "scale positive"),
        (lambda self, parents, gain, log_width: dist.Exponential(parents.sum(-1).exp()), "all real numbers"),
    ],
)
def test_a_faulty_class_is_refused_before_the_fit(law, message, truth, monkeypatch):
    monkeypatch.setattr("pyro_crl._infer.fit", pytest.fail)
    with pytest.raises(ValueError, match=message):
        pyro_crl.infer(truth.envs, mechanisms=type("Faulty", (Saturating,), {"law": law}))


def test_an_instance_is_refused(truth):
    with pytest.raises(ValueError, match="the class itself"):
        pyro_crl.infer(truth.envs, mechanisms=Saturating())


@pytest.mark.slow
@pytest.mark.parametrize("case", [{"n_latents": 6}, {"n_columns": 8, "measurement_noise": 0.3}])
def test_it_works_with_many_latents_and_with_noise(case, hasty):
    truth = pyro_crl.simulate(rows=200, **case)
    n = len(truth.graph)
    post = hasty(truth.envs, mechanisms=Saturating, n_latents=n, noise="measurement_noise" in case)
    assert post.mechanisms == "Saturating" and np.isfinite(post.log_prob(truth.envs[1], 1)).all()
    assert np.isfinite(post.sample(10, env=1)[0]).all()


class Shared(pyro_crl.Mechanism):
    """One weight for all parents."""

    def shapes(self, n):
        return {"gain": ()}

    def law(self, parents, gain):
        return dist.Normal(2 * gain * parents.tanh().sum(-1), 1)


class Plain(pyro_crl.Mechanism):
    def shapes(self, n):
        return {}

    def law(self, parents):
        return dist.Laplace(torch.zeros_like(parents[..., 0]), 0.7)


@pytest.mark.parametrize("kind", [Saturating, Shared, Plain])
def test_a_parent_has_no_effect_once_the_terms_of_its_edge_are_off(kind):
    graph, nobody = torch.tensor([[0, 0, 1], [0, 0, 0], [0, 1, 0]]).bool(), torch.zeros(3, dtype=torch.bool)
    terms = OwnTerms.all(kind, 3).within(~torch.eye(3, dtype=torch.bool))
    coefficients = torch.randn(len(terms), terms.size) * terms.acting(graph)[:, None]
    cross = terms.to_noise(*torch.randn(2, 20, 3), coefficients, nobody)[2]
    assert torch.equal(cross.any(0).T, graph & (kind is not Plain)) and terms.gated == (kind is Shared)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Saturating, Shared])
def test_an_edge_is_found_and_no_other(kind, rng):
    targets = np.eye(4, 3, -1, dtype=bool)
    noise = rng.laplace(0, 0.7, (4, 1500, 3)) if kind is Saturating else rng.normal(size=(4, 1500, 3))
    z = noise + 2 * targets[:, None]
    z[..., 2] += 2 * np.tanh(z[..., 0] - 0.5) * ~targets[:, 2:]
    x = np.arcsinh(z @ [[1, 0.5, 0], [-0.4, 1, 0.3], [0.2, -0.5, 1]] / 2)
    post = pyro_crl.infer(list(x), mechanisms=kind, effort="quick", progress=False)
    assert np.argwhere(post.map_graph).tolist() == [[0, 2]] and post.edge_probs[0, 2] > 0.9
    # The model that is kept is the one that was fitted.
    drawn = post.sample(4000, env=1, seed=0)[1]
    assert np.cov(drawn.T) == pytest.approx(np.cov(post.latents[1].T), abs=0.15)


def test_a_law_without_weights_is_fitted(truth, hasty):
    post = hasty(truth.envs, mechanisms=Plain)
    assert post.mechanisms == "Plain" and np.isfinite(post.log_prob(truth.envs[1], 1)).all()
