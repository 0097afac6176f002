from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from models import goals, regress, runner, study
from models.scores.recovery import score
from models.studies import STUDIES
from models.systems.program import ROWS, System


def test_a_study_resumes_from_results_of_the_same_source_only(tmp_path):
    calls = []

    def run(draw, _):
        calls.append(draw)
        if len(calls) == 2:
            raise OSError("interrupted")
        return {"right": draw > 0}

    toy = study.Study(run, range(3), [goals.right(2), goals.right(3)])
    tasks = [runner.Task("toy", toy, draw, Path()) for draw in toy.draws]
    with pytest.raises(OSError, match="interrupted"):
        runner.run(tasks, tmp_path, 1, "old")
    assert runner.goals(toy, runner.run(tasks, tmp_path, 1, "old")).met.tolist() == [True, False]
    runner.run(tasks, tmp_path, 1, "new")
    assert calls == [0, 1, 1, 2, 0, 1, 2]


def test_the_fingerprint_follows_the_source(tmp_path):
    (tmp_path / "a.py").write_text("x = 1")
    before = runner.fingerprint([tmp_path])
    (tmp_path / "a.py").write_text("x = 2")
    assert runner.fingerprint([tmp_path]) != before


def worse(now):
    comparison = regress.compare(now, pd.read_csv(regress.RECORD))
    return comparison.figure[comparison.worse].tolist()


def test_regress_judges_pooled_scores_and_every_sure_false_claim():
    record = pd.read_csv(regress.RECORD)
    assert record.draw.tolist() == [task.draw for task in regress.tasks()]
    scatter, first = np.resize([0.02, -0.02], len(record)), record.index == 0
    assert worse(record) == []
    assert worse(record.assign(graph_brier=record.graph_brier + scatter + 0.3 * first)) == []
    assert worse(record.assign(graph_brier=record.graph_brier + scatter + 0.01)) == ["graph_brier"]
    assert worse(record.assign(latent_error=record.latent_error + scatter - 0.01)) == []
    assert worse(record.assign(sure_and_false=record.sure_and_false + first)) == ["sure_and_false"]
    with pytest.raises(ValueError, match=r"draws \[90000\] are not those on record"):
        worse(record.assign(checksum=record.checksum + 0.01 * first))


def test_regress_counts_the_claims_that_are_sure_and_false(post, truth, true_latents):
    named = replace(truth, latents=true_latents, targets=truth.targets[[1, 0, 2]])
    right = regress.scores(post, named)
    assert right["sure_and_false"] == 0 and max(right[name] for name in regress.LOSSES) < 0.02
    # The edge and the link are claimed, of three claims in all.
    unlinked = regress.scores(post, replace(named, weights=0 * truth.weights))
    assert unlinked["sure_and_false"] == 2 and unlinked["graph_brier"] == pytest.approx(2 / 3, abs=0.02)
    merged = regress.scores(post, replace(named, targets=np.array([[1, 0], [0, 0], [1, 0]], bool)))
    assert merged["target_brier"] == pytest.approx(1 / 6, abs=0.01)


def test_the_pyro_program_has_the_covariance_of_its_linear_system():
    system, confounding = System.of(4, 0), np.array([1.0, 0, -0.5, 0])
    latents = system.latents(confounding=confounding)
    assert latents.shape == (5, ROWS, 4)
    for z, cut, scales in zip(latents, system.cut, system.scales, strict=True):
        total, shared = np.linalg.inv(np.eye(4) - system.weights * ~cut), confounding * ~cut
        exact = total.T @ (np.diag(scales**2) + np.outer(shared, shared)) @ total
        spreads = exact.diagonal() ** 0.5
        assert abs((np.cov(z.T) - exact) / np.outer(spreads, spreads)).max() < 0.05


def test_a_wrong_graph_or_target_is_not_right(post, truth, true_latents):
    named = replace(truth, latents=true_latents, targets=truth.targets[[1, 0, 2]])
    cases = (named, replace(named, weights=truth.weights.T), replace(named, targets=named.targets[::-1]))
    assert [score(post, case, 0)["right"] for case in cases] == [True, False, False]


@pytest.mark.slow
def test_the_hardest_published_bivariate_file(data_folder):
    result = STUDIES["bivariate"].run(4, data_folder / "published")
    assert result["right"] and result["mcc"] > 0.95
