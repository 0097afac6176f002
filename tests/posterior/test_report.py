import base64
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from matplotlib import pyplot

from pyro_crl import Posterior


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


def test_in_a_browser_the_page_is_whole_and_names_are_text(awkward, browser, tmp_path):
    awkward.report(path := tmp_path / "report.html")
    assert not pyplot.get_fignums()
    page, requests = browser.new_page(offline=True, viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())

    text = page.inner_text("body")
    expected = [*awkward.environments, *awkward.loadings().index, "No check failed.", "seed=7", "pyro-ppl"]
    assert [part for part in expected if part not in text] == []
    assert not page.locator("b, script, img:not(figure img)").count()
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 5 and min(widths) > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    graph = base64.b64decode(page.locator("img").first.get_attribute("src").split(",")[1])
    assert set(awkward.latent_names) <= set(ElementTree.fromstring(graph).itertext())


def test_a_notebook_gets_tables_in_which_names_are_text(awkward):
    root = ElementTree.fromstring(awkward._repr_html_())
    links, latents, edges = ([[cell.text for cell in row] for row in body] for body in root.iter("tbody"))
    assert [row[0] for row in latents] == awkward.latent_names
    assert links == [[*awkward.latent_names, ">0.99", "0.50", "linked"]]
    assert edges == [[*awkward.edges().iloc[0, :2], ">0.99"]]


def test_a_failed_check_comes_before_any_picture(post, tmp_path):
    notes = replace(post._record.notes, agreement=[0.1, 0.1])
    Posterior(replace(post._record, notes=notes)).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert re.search(r"A check failed.*Failed \(stability\)", page[: page.index("<img")], re.DOTALL)


def test_rival_graphs_are_drawn_only_if_they_have_a_chance(post, wide, tmp_path):
    for fit, drawn in ((post, False), (wide[1], True)):
        fit.report(tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert ("The most probable graphs" in page) == drawn != ("No other graph" in page)


def test_a_missing_folder_is_named(post, tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        post.report(tmp_path / "absent" / "report.html")
