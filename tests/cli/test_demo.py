import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install_outside_the_checkout(source, tmp_path, monkeypatch):
    pip = (sys.executable, "-m", "pip")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", package, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(*pip, "install", "--no-deps", "--target", site, package, cwd=tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert run(sys.executable, "-c", "import pyro_crl; print(pyro_crl.__file__)", cwd=tmp_path).startswith(
        str(site)
    )
    assert not (site / "models").exists()

    shown = run(site / "bin" / "pyro-crl", "demo", "--effort", "quick", cwd=tmp_path)
    assert re.search(r"^graph +V1 -> V2 +V1 -> V2$", shown, re.MULTILINE)
    assert len(re.findall(r"^target of [AB] +(V\d) +\1$", shown, re.MULTILINE)) == 2
    assert float(shown.split()[-1]) > 0.97
