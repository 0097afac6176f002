from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from models import goals, regress, runner, study
from models.scores.recovery import score
from models.studies import QUICK, STUDIES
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


def test_regress_names_what_got_clearly_worse():
    record = pd.read_csv(regress.RECORD)
    assert dict(zip(record.study, record.draw, strict=True)) == {
        name: STUDIES[name].draws[0] for name in QUICK
    }
    now = record.assign(seconds=1.0, false_link=0.5, mcc=record.mcc - 0.001)
    now.loc[0, "mcc"] -= 0.05
    now.loc[1, "false_edge"] += 0.9
    now.loc[2, "false_link"] = 0.95
    expected = ["mcc", "false_edge", "false_link"] + [""] * (len(record) - 3)
    assert regress.compare(now, record).worse.tolist() == expected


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
