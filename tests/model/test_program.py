import itertools

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats

from pyro_crl import Model, simulate
from pyro_crl._model import conjugate
from pyro_crl._model.graphs import all_dags
from pyro_crl._model.guide import Guide
from pyro_crl._model.linear import OFFSET_SCALE, RATE, SHAPE, WEIGHT_SCALES
from pyro_crl._model.priors import GraphPrior

ELBO = TraceEnum_ELBO(max_plate_nesting=2)


def scatter_of(z):
    u = torch.nn.functional.pad(z, (0, 1), value=1.0)
    return u.mT @ u


def exact_log_evidence(z, graph, targets):
    """With normal-gamma priors, the column of each mechanism is one multivariate t."""

    def marginal(y, parents):
        covariance = np.eye(len(y)) + conjugate.WEIGHT_SCALE**2 * parents @ parents.T + OFFSET_SCALE**2
        return stats.multivariate_t(shape=covariance * RATE / SHAPE, df=2 * SHAPE).logpdf(y)

    total = 0
    for j in range(len(graph)):
        alone = np.concatenate(z[~targets[:, j]])
        total += marginal(alone[:, j], alone[:, graph[:, j]])
        total += sum(marginal(rows[:, j], rows[:, :0]) for rows in z[targets[:, j]])
    return total


def test_the_enumerated_loss_is_the_sum_done_by_hand(rng):
    """Over three graphs, each with its own flow, and two candidate targets an environment, on a minibatch."""
    candidates = np.array([[[0, 0], [1, 1]], [[1, 0], [0, 1]], [[0, 1], [0, 0]]], bool)
    model = Model(2, targets=candidates).double()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    x, sizes = torch.randn(3, 4, 2).double(), torch.tensor([40, 4, 12])
    values = {
        "precision": rng.uniform(0.5, 2, 2),
        "coefficients": rng.normal(size=(2, 3)),
        "intervened_precision": rng.uniform(0.5, 2, (3, 1, 2)),
        "intervened_mean": rng.normal(size=(3, 1, 2)),
    }
    q_graph, q_target = np.array([0.2, 0.5, 0.3]), np.array([[0.9, 0.1], [0.3, 0.7], [0.6, 0.4]])

    target_prior = np.array([[1 / 2, 1 / 2], [1 / 2, 1 / 2], [1 / 3, 2 / 3]])

    def guide(x, sizes):
        pyro.sample(
            "graph", pyro.distributions.Categorical(torch.tensor(q_graph)), infer={"enumerate": "parallel"}
        )
        with pyro.plate("environments", 3, dim=-2):
            categorical = pyro.distributions.Categorical(torch.tensor(q_target)[:, None])
            pyro.sample("target", categorical, infer={"enumerate": "parallel"})

    conditioned = pyro.condition(model, {name: torch.tensor(value) for name, value in values.items()})
    precision, coefficients, new_precision, new_mean = values.values()
    expected = stats.gamma(SHAPE, scale=1 / RATE).logpdf(np.append(precision, new_precision)).sum()
    units = np.sqrt(precision / precision[:, None])
    expected += np.log(
        sum(p * stats.norm(0, s * units).pdf(coefficients[:, :2]) for s, p in WEIGHT_SCALES.items())
    ).sum()
    expected += stats.norm(0, OFFSET_SCALE / np.sqrt(precision)).logpdf(coefficients[:, 2]).sum()
    expected += stats.norm(0, OFFSET_SCALE / np.sqrt(new_precision)).logpdf(new_mean).sum()
    for k, (graph, prior) in enumerate(zip(all_dags(2), [0.5, 0.25, 0.25], strict=True)):
        z, log_det = (v.detach().numpy() for v in model._observation.unmix(x, torch.tensor(k)))
        for choice in itertools.product(range(2), repeat=3):
            q = q_graph[k] * q_target[range(3), choice].prod()
            log_p = np.log(prior * target_prior[range(3), choice].prod())
            for e, hit in enumerate(candidates[range(3), choice]):
                mean = np.where(hit, new_mean[e], z[e] @ (coefficients[:, :2].T * graph) + coefficients[:, 2])
                scale = np.where(hit, new_precision[e], precision) ** -0.5
                log_p += sizes[e].item() / 4 * (stats.norm(mean, scale).logpdf(z[e]).sum() + log_det[e].sum())
            expected += q * (log_p - np.log(q))
    assert -ELBO.loss(conditioned, guide, x, sizes) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_under_an_identity_mixing_evidence_and_guide_are_exact(n):
    truth = simulate(n, rows=12, seed=n)
    z = np.stack(list(truth.latents.values()))
    model = Model(n, targets=truth.targets, mixing="identity").double()
    graphs, targets = model.graphs, torch.tensor(truth.targets)
    exact = np.array([exact_log_evidence(z, graph, truth.targets) for graph in all_dags(n)])
    scatter = scatter_of(torch.tensor(z)).expand(len(graphs), -1, -1, -1)
    assert conjugate.log_evidence(scatter, graphs, targets).sum(-1).numpy() == pytest.approx(exact)

    # At the exact posterior, and only there, every single draw of the ELBO equals the log-evidence.
    def with_the_conjugate_prior(_):
        precision = pyro.sample(
            "precision", pyro.distributions.Gamma(scatter.new_full((n,), SHAPE), RATE).to_event(1)
        )
        spread = conjugate.prior_scales(n, scatter) * precision.rsqrt()[..., None]
        coefficients = pyro.sample("coefficients", pyro.distributions.Normal(0, spread).to_event(2))
        return {"precision": precision, "coefficients": coefficients}

    model._mechanisms.base = with_the_conjugate_prior
    joint = torch.tensor(exact) + torch.tensor(GraphPrior.of(n).of_graphs(all_dags(n))).log_softmax(0)
    guide = Guide(model, conjugate.posterior(scatter, graphs, targets))
    guide.graph_logits = joint
    for _ in range(3):
        assert -ELBO.loss(model, guide, torch.tensor(z)) == pytest.approx(joint.logsumexp(0).item(), abs=1e-5)


def test_plain_svi_fits_the_mechanisms():
    truth = simulate(rows=300, weights=[[0, 1.5], [0, 0]], intervened_means=2, noise_scales=1)
    x = torch.tensor(np.stack(list(truth.latents.values()))).float()
    model = Model(2, targets=truth.targets, mixing="identity")
    with pyro.get_param_store().scope():
        guide = AutoNormal(pyro.poutine.block(model, hide=["graph", "target"]))
        svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.993}), ELBO)
        for _ in range(400):
            svi.step(x)
        assert guide.median()["coefficients"][1, 0].item() == pytest.approx(1.5, abs=0.15)
        known_targets = pyro.condition(model, {"target": torch.zeros(3, 1, dtype=torch.long)})
        graph = ELBO.compute_marginals(known_targets, guide, x)["graph"].probs.argmax()
    assert np.array_equal(model.graphs[graph], truth.graph)


def test_plain_svi_trains_the_flows_of_one_model_only():
    x = torch.tensor(np.stack(list(simulate(rows=200).envs.values()))).float()
    other, model = Model(2), Model(2)
    other(x)
    untouched = [p.clone() for p in other.parameters()]
    scatter = scatter_of(x).expand(3, -1, -1, -1)
    guide = Guide(model, conjugate.posterior(scatter, model.graphs, model.targets[:, 0]))
    guide.requires_grad_(False)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.005}), ELBO)
    losses = [svi.step(x) for _ in range(60)]
    assert np.mean(losses[-5:]) < losses[0] - 100
    assert all(torch.equal(a, b) for a, b in zip(untouched, other.parameters(), strict=True))


def test_the_program_simulates_what_it_scores():
    model = Model(2, graphs=[[[0, 1], [0, 0]]]).double()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    values = {"precision": [1.0, 4.0], "coefficients": [[9, 9, 1.0], [2.0, 9, 0]]}
    values |= {"intervened_precision": [1.0, 1.0], "intervened_mean": [-3.0, 5.0]}
    conditioned = pyro.condition(model, {name: torch.tensor(v).double() for name, v in values.items()})
    z = pyro.poutine.trace(conditioned).get_trace(rows=20_000).nodes["latents"]["value"].detach()
    assert z.mean(1).numpy() == pytest.approx(np.array([[1, 2], [-3, -6], [1, 5]]), abs=0.06)
    assert z.var(1).numpy() == pytest.approx(np.array([[1, 4.25], [1, 4.25], [1, 1]]), rel=0.05)


def test_each_vectorised_draw_uses_the_flow_of_its_own_graph():
    model = Model(2).double()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    with pyro.plate("draws", 6, dim=-3):
        nodes = pyro.poutine.trace(model).get_trace(rows=5).nodes
    for x, z, graph in zip(*(nodes[name]["value"] for name in ("x", "latents", "graph")), strict=True):
        torch.testing.assert_close(model._observation.unmix(x, graph[0, 0])[0], z)
    assert Predictive(model, num_samples=4, parallel=True)(rows=5)["x"].shape == (4, 3, 5, 2)


@pytest.mark.parametrize("arguments", [(), (torch.randn(3, 4, 2),)])
@pytest.mark.parametrize("mixing", ["flow", "identity"])
def test_it_renders_the_graph_as_a_cause_of_the_latents_and_those_of_the_rows(mixing, arguments):
    pytest.importorskip("graphviz")
    source = pyro.render_model(Model(2, mixing=mixing), model_args=arguments).source.replace('"', "")
    assert all(
        f"{site} -> latents" in source for site in ("graph", "target", "coefficients", "intervened_mean")
    )
    assert "latents -> x" in source and "x -> latents" not in source and "coefficients -> x" not in source


def test_an_intervention_on_the_latents_changes_the_rows():
    z, transform = (
        torch.randn(3, 5, 2),
        pyro.distributions.transforms.AffineTransform(1.0, torch.tensor([2.0, -3.0])),
    )
    x = pyro.poutine.do(Model(2, mixing=transform), {"latents": z})(rows=5)
    torch.testing.assert_close(x, 1 + z * torch.tensor([2.0, -3.0]))


def test_a_fitted_model_takes_an_intervention_on_its_latents(post):
    z = torch.randn(3, 5, 2).double()
    x = pyro.poutine.do(post.model, {"latents": z})(rows=5)
    assert post.transform(x[1].numpy(), "control") == pytest.approx(z[1].numpy(), abs=1e-4)


def test_conditioning_the_rows_is_passing_them():
    model, x = Model(2), torch.randn(3, 4, 2)
    given = pyro.poutine.trace(model).get_trace(x)
    conditioned = pyro.poutine.trace(pyro.poutine.replay(pyro.condition(model, {"x": x}), given)).get_trace()
    assert conditioned.log_prob_sum().item() == pytest.approx(given.log_prob_sum().item())


def test_a_transform_mixes_with_its_own_density_and_is_trained():
    spline, x = pyro.distributions.transforms.spline_coupling(2), torch.randn(3, 50, 2)
    model, plain = Model(2, mixing=spline), Model(2, mixing="identity")
    mixed = pyro.poutine.trace(model).get_trace(x)
    z = spline.inv(x)
    unmixed = pyro.poutine.trace(pyro.poutine.replay(plain, mixed)).get_trace(z)
    expected = unmixed.log_prob_sum() - spline.log_abs_det_jacobian(z, x).sum()
    assert mixed.log_prob_sum().item() == pytest.approx(expected.item(), rel=1e-5)

    guide, before = Guide(model, model._mechanisms.guide(3, 3)), [p.clone() for p in spline.parameters()]
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), ELBO)
    for _ in range(3):
        svi.step(x)
    assert not any(torch.equal(a, b) for a, b in zip(before, spline.parameters(), strict=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Model(6), "Pass graphs="),
        (lambda: Model(2, graphs=[[[0, 1], [1, 0]]]), "has a cycle"),
        (lambda: Model(2, graphs=[[0, 1], [0, 0]]), r"\(K, 2, 2\)"),
        (lambda: Model(2, targets=np.eye(3)), r"\(E, 2\)"),
        (lambda: Model(2, mechanisms="cubic"), "'linear', 'location_scale', 'flow'"),
        (lambda: Model(2, mixing="linear"), "'flow', 'identity', or a Pyro or torch transform"),
        (lambda: Model(2)(torch.zeros(5, 2)), r"\(3, rows, 2\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_flow_for_each_of_too_many_graphs_is_refused():
    with pytest.raises(ValueError, match="29,281 graphs would each get a flow"):
        Model(5)
