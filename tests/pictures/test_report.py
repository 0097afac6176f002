import base64
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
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
    expected = [
        *awkward.environments,
        *awkward.loadings().index,
        "Graph: no check failed.",
        "seed=7",
        "pyro-ppl",
    ]
    assert [part for part in expected if part not in text] == []
    assert not page.locator("b, img:not(figure img)").count() and page.title() == "pyro_crl report"
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 4 and min(widths) > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    graph = base64.b64decode(page.locator("img").nth(1).get_attribute("src").split(",")[1])
    assert set(awkward.latent_names) <= set(ElementTree.fromstring(graph).itertext())


def test_a_notebook_gets_tables_in_which_names_are_text(awkward):
    root = ElementTree.fromstring(awkward._repr_html_())
    links, latents, edges = ([[cell.text for cell in row] for row in body] for body in root.iter("tbody"))
    assert [row[0] for row in latents] == awkward.latent_names
    assert links == [[*awkward.latent_names, ">0.99", "0.50", "linked", "<0.01"]]
    assert edges == [[*awkward.edges().iloc[0, :2], ">0.99"]]


def test_findings_come_first_and_each_part_has_its_own_verdict(post, tmp_path):
    notes = replace(post._record.notes, agreement=[0.1, 0.1])
    Posterior(replace(post._record, notes=notes)).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    order = r"Latent drug.*?Targets: no check failed.*?<h2>Graph.*?Graph: a check failed.*?<img.*?Failed \(stability\)"
    assert re.search(order, page, re.DOTALL)
    assert page.index("Failed checks in all: 1.") < page.index("<h2>Graph") and "tentative" not in page


def test_a_latent_whose_experiment_is_in_doubt_is_tentative(post, tmp_path, monkeypatch):
    monkeypatch.setattr(Posterior, "target_probs", post.target_probs * [0.6, 1])
    post.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Latent drug, tentative" in page and "drug (probability 0.60)" in page
    assert "Latent heat, tentative" not in page


def test_in_a_browser_tables_sort_by_number_and_filter_by_text(awkward, browser, tmp_path):
    effects = np.array([[10, -2], [9, -11], [0, 0]]) + np.array([0, -1, 1])[:, None, None]
    Posterior(replace(awkward._record, effects=effects, controls=(2,))).report(
        path := tmp_path / "report.html"
    )
    page, errors = browser.new_page(offline=True), []
    page.on("console", lambda message: errors.append(message.text))
    page.goto(path.as_uri())
    table = page.locator(".sortable").nth(1)

    def shown():
        return table.locator("tbody tr:visible td:nth-child(3)").all_inner_texts()

    for expected in (["-11.00", "-2.00", "+9.00", "+10.00"], ["+10.00", "+9.00", "-2.00", "-11.00"]):
        table.locator("th button").nth(2).click()
        assert shown() == expected
    page.locator("input").nth(1).fill("<B>bold <img")
    assert shown() == ["-2.00"] and page.locator("output").nth(1).inner_text() == "1 of 4 rows"
    assert not errors and not page.locator("b").count()


def test_rival_graphs_are_drawn_only_if_they_have_a_chance(post, wide, tmp_path):
    for fit, drawn in ((post, False), (wide[1], True)):
        fit.report(tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert ("The most probable graphs" in page) == drawn != ("No other graph" in page)


def test_a_missing_folder_is_named(post, tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        post.report(tmp_path / "absent" / "report.html")
