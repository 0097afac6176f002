from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

from pyro_crl import Posterior, metrics


def test_the_graph_targets_and_latents_are_the_true_ones(post, truth, true_latents):
    order = metrics.match(post.latents, true_latents)
    assert metrics.mcc(post.latents, true_latents) > 0.98
    assert metrics.expected_shd(post, truth.graph, order) < 0.05
    assert post.target_probs[:, order] == pytest.approx(truth.targets[[1, 0, 2]] * 1.0, abs=0.01)
    assert post.environments == ["drug", "control", "heat"] and post.latent_names == ["drug", "heat"]


def test_latents_are_standardised_and_signed(post):
    z = post.latents
    assert z["control"].mean(0) == pytest.approx(0, abs=1e-4) and z["control"].var(0) == pytest.approx(
        1, abs=1e-4
    )
    assert z["drug"][:, 0].mean() > 0.5 and z["heat"][:, 1].mean() > 0.5


def test_graphs_edges_and_guide_agree(wide):
    envs, post = wide
    probs = post.graph_probs
    assert probs[0] < 0.99 and probs.sum() == pytest.approx(1) and (np.diff(probs) <= 0).all()
    assert post.graphs.dtype == bool and np.array_equal(post.map_graph, post.graphs[0])
    site = pyro.poutine.trace(post.guide).get_trace().nodes["graph"]
    assert site["fn"].probs.numpy() == pytest.approx(probs)
    table = post.edges()
    assert len(table) == 6 and table.probability.is_monotonic_decreasing
    for cause, effect, p in table.itertuples(index=False):
        assert p == pytest.approx(probs[post.graphs[:, cause - 1, effect - 1]].sum())
    x = torch.tensor(np.stack(list(envs.values())))
    assert np.isfinite(pyro.infer.TraceEnum_ELBO(max_plate_nesting=2).loss(post.model, post.guide, x))


def test_the_fitted_program_simulates_the_data(post, frames):
    x = pyro.infer.Predictive(post.model, guide=post.guide, num_samples=4)(rows=1000)["x"].numpy()
    for e, frame in enumerate(frames.values()):
        quartiles = np.quantile(x[:, e].reshape(-1, 2), [0.25, 0.5, 0.75], axis=0)
        shares = (frame.to_numpy() < quartiles[:, None]).mean(1)
        assert np.abs(shares - [[0.25], [0.5], [0.75]]).max() < 0.07


def test_transform_matches_columns_by_name(post, frames):
    frame = frames["heat"]
    for x in (frame[["v", "u"]].assign(note="text"), frame.to_numpy(), torch.tensor(frame.to_numpy())):
        assert post.transform(x) == pytest.approx(post.latents["heat"])
    assert post.transform(frame[:1]) == pytest.approx(post.latents["heat"][:1])
    assert post.transform(frame[:0]).shape == (0, 2)
    with pytest.raises(ValueError, match="no column 'v'"):
        post.transform(frame[["u"]])
    with pytest.raises(ValueError, match="has 3 columns"):
        post.transform(np.ones((4, 3)))


def test_log_prob_is_a_density_in_the_data_s_units(post, frames):
    pooled = pd.concat(frames.values())
    u, v = (np.linspace(c.min() - c.std(), c.max() + c.std(), 500) for _, c in pooled.items())
    grid = np.stack(np.meshgrid(u, v), -1).reshape(-1, 2)
    for name, frame in frames.items():
        assert np.exp(post.log_prob(grid, name)).sum() * (u[1] - u[0]) * (v[1] - v[0]) == pytest.approx(
            1, abs=0.02
        )
        assert max(frames, key=lambda env: post.log_prob(frame, env).mean()) == name


def test_log_prob_refuses(post, frames, wide):
    with pytest.raises(ValueError, match="No environment is named 0"):
        post.log_prob(frames["heat"], 0)
    with pytest.raises(ValueError, match="6 columns and 3 latents"):
        wide[1].log_prob(wide[0][0], 0)


def test_to_frame_keeps_index_order_and_environment(post, frames):
    table = post.to_frame()
    assert list(table.columns) == ["environment", "drug", "heat"]
    assert table.index.equals(pd.concat(frames.values()).index) and table.index.name == "id"
    assert table.loc["heat7"].tolist() == ["heat", *post.latents["heat"][7]]


def test_changing_a_result_does_not_change_the_posterior(post):
    post.latents["drug"][:] = 0
    post.graphs[:] = False
    assert post.latents["drug"].any() and post.graphs.any()


def test_summary(post, wide):
    cause, effect, _ = post.edges().iloc[0]
    assert f"Most probable graph (probability >0.99): {cause} -> {effect}" in post.summary()
    assert str(post) == post.summary() and len(str(post).splitlines()) < 28
    assert f"(probability {wide[1].graph_probs[0]:.2f})" in str(wide[1])


def test_the_summary_owns_up_to_an_unsettled_or_disputed_fit(post):
    record = post._record
    edges = torch.stack([record.program.edges[0], record.program.edges[0].T])
    changes = {
        "before it settled": {"notes": replace(record.notes, settled=False)},
        "runner-up is 3": {"notes": replace(record.notes, runner_up=3)},
        "Different starts disagree": {"program": replace(record.program, edges=edges)},
    }
    for phrase, change in changes.items():
        assert phrase not in str(post)
        assert phrase in str(Posterior(replace(record, **change)))


def test_no_rows_have_no_latents(post, frames):
    assert post.transform(frames["drug"][:0]).shape == post.transform(np.zeros((0, 2))).shape == (0, 2)


def test_threads_fill_gaps_alike_and_leave_no_trace(post, frames):
    gappy = frames["drug"][:50].assign(u=np.nan)
    expected, state = post.transform(gappy), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(z, expected) for z in pool.map(post.transform, [gappy] * 12))
    assert not pyro.poutine.runtime._PYRO_STACK and torch.equal(torch.get_rng_state(), state)
