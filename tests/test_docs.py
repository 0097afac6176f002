import doctest
import re
from pathlib import Path

import pyro
import pytest
from matplotlib import pyplot

import pyro_crl
from pyro_crl import metrics
from pyro_crl._model import mechanisms, own_noise, program
from pyro_crl._simulation import simulate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, hasty, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    infer = pyro_crl.infer
    monkeypatch.setattr(pyro_crl, "infer", lambda envs, **given: infer(envs, **given | {"effort": "quick"}))
    names = {}
    with pyro.get_param_store().scope():
        exec("\n".join(examples(page)), names)
    pyplot.close("all")
    assert names["post"].graph_probs.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted((ROOT / "tutorials").glob("*.py"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("module", [mechanisms, own_noise, program, simulate, metrics])
def test_the_examples_in_docstrings_run(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed
