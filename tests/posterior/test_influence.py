import numpy as np
import pytest
import torch

from pyro_crl import simulate
from pyro_crl._inference.initialise.bfgs import minimise
from pyro_crl._inference.moments import Moments
from pyro_crl._model import conjugate
from pyro_crl._posterior import doubt

CHAIN = np.array([[0, 0.8, 0], [0, 0, -1.5], [0, 0, 0]])


def chain(rows, seed=0):
    truth = simulate(3, rows=rows, weights=CHAIN, noise_scales=1, targets=np.eye(4, 3, -1), seed=seed)
    return list(truth.latents.values()), truth.graph, truth.targets


def test_influences_are_those_of_the_environment(exact):
    post = exact(*chain(20_000))
    usual, cut = (post.influence(env).set_index(["cause", "effect"]) for env in (None, 2))
    assert list(usual.columns) == ["probability", "mean", "low", "high"] and len(usual) == 6
    for table, pair, square in (usual, "ab", 0.64), (usual, "bc", 2.25 * 1.64), (cut, "bc", 2.25):
        row = table.loc[tuple(pair)]
        assert (
            row["mean"] == pytest.approx(np.log1p(square) / 2, rel=0.05) and row.low < row["mean"] < row.high
        )
    assert not cut.loc["a", "b"].any() and not usual.loc["a", "c"].any()
    with pytest.raises(ValueError, match="No environment is named 'x'"):
        post.influence("x")


def test_draws_spread_as_fits_with_an_unknown_affine_map_do(exact, monkeypatch):
    monkeypatch.setattr(doubt, "DESIGN_EFFECT", 1)
    latents, graph, targets = chain(500)
    draws = exact(latents, graph, targets).to_arviz().posterior["weights"].sel(cause="a", effect="b")

    tables = torch.tensor(np.array([chain(500, seed)[0] for seed in range(60)]))
    u = torch.nn.functional.pad(tables, (0, 1), value=1.0)
    moments, graphs = Moments(u.mT @ u, torch.zeros(60)), torch.tensor(graph).expand(60, 3, 3)

    def heads_of(values, which=slice(None)):
        """Each latent has a variance of 1 in the control."""
        linear = torch.eye(3) + values.view(-1, 3, 3) * (1 - torch.eye(3))
        variances = (linear @ moments[which].gaussians()[1][:, 0] * linear).sum(-1, keepdim=True)
        return torch.nn.functional.pad(linear * variances.rsqrt(), (0, 1))

    def loss(values, which):
        moved = moments[which].after(heads_of(values, which))
        return (
            -(
                conjugate.log_evidence(moved.scatter, graphs[which], torch.tensor(targets)).sum(-1)
                + moved.log_det
            )
            / 2000
        )

    heads = heads_of(minimise(loss, torch.zeros(60, 9).double(), 1e-9, 200))
    weights = conjugate.posterior(moments.after(heads).scatter, graphs, torch.tensor(targets)).coefficients[
        :, 1, 0
    ]
    scales = tables[:, 0].std(1)
    refitted = (weights * scales[:, 1] / scales[:, 0]).std().item()
    held = (
        conjugate.posterior(moments.scatter, graphs, torch.tensor(targets)).coefficients[:, 1, 0].std().item()
    )
    assert 0.75 < float(draws.std()) / refitted < 1.3 and float(draws.std()) > 1.2 * held


def test_a_latent_that_is_never_left_alone_has_no_usual_mechanism(exact):
    latents, graph, targets = chain(500)
    post = exact(latents[1:2] * 2, graph, targets[[1, 1]], observational=None)
    with pytest.warns(UserWarning, match="Every environment intervenes on latent 'a'"):
        assert np.isfinite(post.influence()["mean"]).all()


def test_an_edge_in_doubt_has_an_interval_that_reaches_zero(wide):
    table = wide[1].influence()
    assert table[["cause", "effect", "probability"]].equals(wide[1].edges())
    doubtful = table[table.probability.between(0.1, 0.9)]
    assert len(doubtful) and (doubtful.low == 0).all() and (doubtful.high > 0).all()


def test_a_fitted_influence_is_near_the_truth(post, truth):
    cause, effect = truth.latents[0].T
    true = -np.log1p(-(np.corrcoef(cause, effect)[0, 1] ** 2)) / 2
    row = post.influence().iloc[0]
    assert row["mean"] == pytest.approx(true, rel=0.2) and row.low < true < row.high
