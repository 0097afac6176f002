import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_crl
from pyro_crl._cli import folder
from pyro_crl._cli.main import main


@pytest.fixture
def files(frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frame in frames.items():
        frame.head(150).rename_axis(None).to_csv(f"{name}.csv")
    return [f"{name}.csv" for name in frames]


def fit(files, *flags):
    main(
        [
            "fit",
            *files,
            "--observational",
            "control",
            "--effort",
            "quick",
            "--no-progress",
            "--out",
            "out",
            *flags,
        ]
    )


def test_fit_writes_the_result_of_the_python_call_and_show_prints_it(files, hasty, tmp_path, capsys):
    fit(["*.csv"], "--seed", "3")
    tables = {file.removesuffix(".csv"): pd.read_csv(file, index_col=0) for file in sorted(files)}
    post = hasty(tables, observational="control", seed=3)
    assert capsys.readouterr().out == f"{post}\n" == (tmp_path / "out/summary.txt").read_text()
    pd.testing.assert_frame_equal(pd.read_csv("out/edges.csv"), post.edges())
    pd.testing.assert_frame_equal(pd.read_csv("out/latents.csv", index_col=0), post.to_frame())
    pd.testing.assert_frame_equal(pd.read_csv("out/effects.csv"), post.effects())
    pd.testing.assert_frame_equal(pd.read_csv("out/links.csv"), post.links())
    assert np.allclose(pd.read_csv("out/loadings.csv", index_col="column"), post.loadings())
    targets = pd.read_csv("out/targets.csv", index_col="environment")
    assert np.allclose(targets.loc[post.environments, post.latent_names], post.target_probs)
    assert len(list((tmp_path / "out").iterdir())) == 10
    assert "seed=3" in (tmp_path / "out/report.html").read_text(encoding="utf-8")

    main(["show", "out"])
    assert capsys.readouterr().out == f"{post}\n"


def test_names_that_look_like_formulas_stay_text_and_force_replaces(frames, hasty, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    named = zip(["=1+1", "control", "-5"], frames.values(), strict=True)
    long = pd.concat(frame.head(100).assign(condition=name) for name, frame in named)
    long.set_axis([f"@{i}" for i in range(300)]).to_parquet("long.parquet")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/edges.csv").write_text("earlier")
    fit(
        ["long.parquet"],
        "--env-column",
        "condition",
        "--force",
        "--target",
        "=1+1",
        "+A",
        "--target",
        "-5",
        "B",
    )
    assert set(pd.read_csv("out/edges.csv").cause) == {"'+A", "B"}
    assert pd.read_csv("out/targets.csv").environment.tolist() == ["'=1+1", "control", "-5"]
    assert (tmp_path / "out/latents.csv").read_text().startswith(",environment,'+A,B\n'@0,'=1+1,")
    assert pyro_crl.load("out/posterior.safetensors").latent_names == ["+A", "B"]


def test_flags_reach_infer(files, monkeypatch):
    def infer(_, **given):
        raise KeyError(given)

    monkeypatch.setattr("pyro_crl._cli.fit.infer", infer)
    flags = "--no-observational --out o --noise no --n-latents 2 --max-targets 2 --mechanisms flow"
    flags += " --device cpu --pair a b"
    with pytest.raises(KeyError) as caught:
        main(
            [
                "fit",
                *files,
                *flags.split(),
                "--columns",
                'u, "v,w"',
                "--target",
                "c",
                "",
                "--edge",
                "A",
                "B",
                "1",
            ]
        )
    expected = {
        "observational": None,
        "n_latents": 2,
        "noise": False,
        "max_targets": 2,
        "mechanisms": "flow",
        "device": "cpu",
        "pairs": [["a", "b"]],
        "columns": ["u", "v,w"],
        "targets": {"c": None},
        "edge_prior": {("A", "B"): 1.0},
    }
    assert {name: caught.value.args[0][name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "earlier"], "summary.txt' exists.*--force"),
        (["--out", "drug.csv"], "Nothing can be written in 'drug.csv'"),
        (["--out", "drug.csv/below"], "Nothing can be written"),
        (["--observational", "none"], "No environment is named 'none'.*--observational, "),
        (["--columns", "u,w"], "no column 'w'.*--columns"),
        (["--env-column", "u"], "one long table"),
        (["--target", "drug", "A", "--target", "drug", "B"], "twice for 'drug'"),
        (["--edge", "A", "B", "often"], "a probability"),
    ],
)
def test_an_error_is_one_line_before_the_fit_and_changes_nothing(
    flags, message, files, tmp_path, monkeypatch
):
    monkeypatch.setattr("pyro_crl._infer.fit", lambda *_: pytest.fail("the fit started"))
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/summary.txt").write_text("kept")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match=rf"\Apyro-crl: error: .*{message}.*\Z"):
        fit(files, *flags)
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "earlier/summary.txt").read_text() == "kept"


def test_force_never_replaces_an_input(files, tmp_path):
    (tmp_path / "heat.csv").rename("latents.csv")
    with pytest.raises(SystemExit, match="is an input"):
        fit([*files[:2], "latents.csv"], "--out", ".", "--force")


@pytest.fixture
def earlier(tmp_path):
    """A folder with all but one of the files of an earlier result."""
    for name in folder.FILES[1:]:
        (tmp_path / name).write_text("earlier")
    return tmp_path


def kept_fit(error):
    return Path(str(error.value).split("fit is in '")[1].split("'")[0])


@pytest.mark.parametrize("locked", ["latents.csv", folder.POSTERIOR, None])
def test_a_result_that_cannot_replace_the_last_is_kept_beside_it(locked, earlier, wide, monkeypatch):
    replace = Path.replace

    def refusing(path, target):
        if locked and target == earlier / locked:
            raise PermissionError(13, "Used by another process", str(target))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", refusing)
    with pytest.raises(OSError, match=locked or "exists") as error:
        folder.write(wide[1], earlier, force=bool(locked))
    files = {path.name: path.read_text() for path in earlier.iterdir() if path.is_file()}
    assert files == dict.fromkeys(folder.FILES[1:], "earlier")
    assert {path.name for path in kept_fit(error).iterdir()} == set(folder.FILES)
    assert str(pyro_crl.load(kept_fit(error) / folder.POSTERIOR)) == str(wide[1])
    (earlier / "usual").mkdir()
    assert kept_fit(error).stat().st_mode == (earlier / "usual").stat().st_mode


def test_a_fit_outlives_a_folder_that_can_no_longer_be_written(earlier, wide, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(earlier))
    with pytest.raises(OSError, match="Nothing can be written") as error:
        folder.write(wide[1], earlier / "latents.csv" / "out", force=False)
    assert str(pyro_crl.load(kept_fit(error))) == str(wide[1])


def test_help_imports_no_heavy_library():
    script = (
        "import sys, atexit; atexit.register(lambda: print(*sys.modules)); "
        "from pyro_crl._cli.main import main; main()"
    )
    shown = subprocess.run(
        [sys.executable, "-c", script, "fit", "--help"], capture_output=True, text=True, check=True
    )
    words = set(shown.stdout.split())
    assert {"--env-column", "argparse"} <= words and not {"torch", "pandas", "numpy"} & words


@pytest.mark.slow
def test_a_screen_is_fitted_from_one_file_and_its_targets_come_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    targets = np.array([-1, -1, 0, 0])[:, None] == [0]
    given = {"n_columns": 40, "rows": 150, "depth": 1000, "batches": 2, "escape": 0.3, "intervened_means": 4}
    truth = pyro_crl.simulate(1, targets=targets, mixing="linear", **given)
    truth.to_frame().replace({"environment": {0: "control"}}).to_csv("cells.csv", index=False)
    fit(
        ["cells.csv"],
        "--env-column",
        "environment",
        "--observational",
        "1",
        "--covariates",
        "batch",
        "--counts",
        "yes",
    )
    shown = capsys.readouterr()
    assert "2: 2, 3" in shown.err and "Covariates: 'batch'" in shown.out
    perturbed = pd.read_csv("out/perturbed.csv").perturbed
    assert np.mean((perturbed > 0.5) == np.concatenate(list(truth.perturbed.values()))) > 0.95


@pytest.mark.filterwarnings("always")
def test_a_failed_check_is_printed_once(files, hasty, monkeypatch, capsys):
    monkeypatch.setattr("pyro_crl._posterior.checks.LEAST_CONTRAST", 1e9)
    fit(files, "--allow-duplicates")
    assert "".join(capsys.readouterr()).count("change it too little") == 1
