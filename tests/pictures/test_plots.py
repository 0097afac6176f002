from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.patches import FancyArrowPatch
from matplotlib.text import Text

from pyro_crl import Posterior, plot

pytestmark = pytest.mark.usefixtures("words")


def arrows(ax, n):
    """Each arrow, by the latents whose dots it joins."""
    dots = ax.collections[0].get_offsets()
    found = {}
    for patch in ax.findobj(FancyArrowPatch):
        found[tuple(int(np.abs(dots - end).sum(1).argmin()) for end in patch._posA_posB)] = patch
    assert len(dots) == n
    return found


OF_TABLES = [name for name in plot.__all__ if name not in ("changes", "strips")]


@pytest.mark.parametrize("name", [name for name in OF_TABLES if name not in ("training", "effects")])
def test_names_stay_text_and_nothing_is_shown(name, awkward, words, monkeypatch):
    monkeypatch.setattr(pyplot, "show", pytest.fail)
    figure = getattr(plot, name)(awkward).get_figure(root=True)
    assert all(latent in " ".join(words(figure)) for latent in awkward.latent_names)
    assert not any(text.get_parse_math() for text in figure.findobj(Text) if "x_1" in text.get_text())


@pytest.mark.parametrize("name", OF_TABLES)
def test_a_plot_goes_where_it_is_told(name, post):
    whole = name in ("graphs", "latents", "training")
    place = pyplot.figure() if whole else pyplot.subplots()[1]
    assert getattr(plot, name)(post, **{"figure" if whole else "ax": place}) is place
    assert len(pyplot.get_fignums()) == 1 and place.get_figure(root=True).axes[0].has_data()


def test_the_plots_of_images_say_what_to_use_for_a_table(post, frames):
    for draw in (plot.changes, lambda post: plot.strips(post, frames)):
        with pytest.raises(ValueError, match="Use plot.effects"):
            draw(post)


def test_arrows_follow_the_edges_and_thicken_with_their_probability(wide):
    post = wide[1]
    drawn = arrows(plot.graph(post), 3)
    assert set(drawn) == set(map(tuple, np.argwhere(post.edge_probs >= 0.05))) and len(drawn) > 1
    widths = [drawn[edge].get_linewidth() for edge in sorted(drawn, key=lambda edge: post.edge_probs[edge])]
    assert widths == sorted(widths) and widths[0] < widths[-1]


def test_each_panel_has_its_graph_and_probability(wide):
    post = wide[1]
    panels = plot.graphs(post, 4).axes
    for ax, graph, p in zip(panels, post.graphs[:4], post.graph_probs[:4], strict=True):
        solid = {edge for edge, patch in arrows(ax, 3).items() if patch.get_linestyle() != ":"}
        assert solid == set(map(tuple, np.argwhere(graph)))
        assert float(ax.get_title().split()[-1].lstrip("<>")) == pytest.approx(p, abs=0.011)
    with pytest.raises(ValueError, match="count=0"):
        plot.graphs(post, 0)


def test_the_effects_are_drawn_by_name(awkward, words):
    ax = plot.effects(awkward)
    rows, columns = (
        [text.get_text() for text in labels] for labels in (ax.get_yticklabels(), ax.get_xticklabels())
    )
    table = awkward.effects().pivot(index="environment", columns="column", values="effect")
    assert np.allclose(ax.images[0].get_array(), table.loc[rows, columns]) and words(ax.figure)


def test_decided_links_are_bold_and_others_faint(post, wide):
    assert [patch.get_alpha() for patch in arrows(plot.graph(post), 2).values()] == [1]
    links = wide[1].edge_probs + wide[1].edge_probs.T
    faint = {edge: patch.get_alpha() < 0.5 for edge, patch in arrows(plot.graph(wide[1]), 3).items()}
    assert any(faint.values()) and all(is_faint == (links[edge] < 0.9) for edge, is_faint in faint.items())


def test_heat_maps_hold_their_tables(post):
    tables = {plot.edges: post.edge_probs, plot.targets: post.target_probs, plot.loadings: post.loadings()}
    for draw, table in tables.items():
        assert np.array_equal(draw(post).images[0].get_array().filled(0), table)
    assert [text.get_text() for text in plot.targets(post).get_yticklabels()] == post.environments


def test_of_many_columns_the_loadings_show_each_latents_strongest(post, rng):
    loadings, names = rng.normal(size=(500, 2)) * [1, 0.1], tuple(f"g{j}" for j in range(500))
    record = replace(post._record, loadings=loadings, columns=replace(post._record.columns, fitted=names))
    shown = [text.get_text() for text in plot.loadings(Posterior(record)).get_yticklabels()]
    assert len(shown) <= 40 and {names[j] for j in abs(loadings).argmax(0)} <= set(shown)


def test_targets_are_starred_at_their_median(post):
    for j, ax in enumerate(plot.latents(post).axes):
        (star,) = [line for line in ax.lines if line.get_marker() == "*"]
        name = post.latent_names[j]
        assert star.get_xydata()[0] == pytest.approx(
            [np.median(post.latents[name][:, j]), post.environments.index(name)]
        )


def test_influences_are_drawn_with_their_intervals(post, words):
    first = post.influence().iloc[0]
    ax = plot.influence(post)
    assert ax.collections[0].get_segments()[0][:, 0] == pytest.approx([first.low, first.high])
    assert f"{first.cause} → {first.effect}" in words(ax.figure)
    assert any("No edge" in text for text in words(plot.influence(post, first.effect).figure))


def test_training_has_a_falling_curve_for_each_stage_and_flow(post):
    panels = {ax.get_title(): ax.lines for ax in plot.training(post).axes}
    assert {stage: len(lines) for stage, lines in panels.items()} == Counter(
        c.stage for c in post._record.curves
    )
    assert len(panels["warming up"]) == 4
    assert all(line.get_ydata()[-1] < line.get_ydata()[0] for line in panels["warming up"])


def test_long_names_that_differ_in_the_middle_stay_distinct(exact, rng):
    names = tuple(f"the knockdown of the gene {j} at the highest dose" for j in (1, 2, 11, 12))
    latents = [rng.normal(size=(100, 4)).cumsum(1) for _ in range(5)]
    post = exact(latents, np.eye(4, k=1, dtype=bool), np.eye(5, 4, -1, dtype=bool), latent_names=names)
    for draw, count in ((plot.influence, 3), (plot.edges, 4)):
        labels = {text.get_text() for text in draw(post).get_yticklabels()}
        assert len(labels) == count and all("…" in label for label in labels)


@pytest.mark.parametrize("n", [2, 20])
def test_long_names_neither_collide_nor_leave_the_figure(n, exact, rng):
    names = tuple(f"knock-out of a gene with a very long name, number {j}" for j in range(n))
    latents = [rng.normal(size=(100, n)) for _ in range(n + 1)]
    graph, targets = np.eye(n, k=1, dtype=bool), np.eye(n + 1, n, -1, dtype=bool)
    post = exact(latents, graph, targets, latent_names=names, environments=("control", *names))
    for draw in (plot.graph, plot.graphs, plot.targets):
        figure = draw(post).get_figure(root=True)
        figure.draw_without_rendering()
        labels = [text for text in figure.findobj(Text) if text.get_visible() and "knock" in text.get_text()]
        assert len(labels) >= n
        assert all(
            figure.bbox.contains(*corner) for text in labels for corner in text.get_window_extent().corners()
        )
        level = [text.get_window_extent().padded(-1) for text in labels if not text.get_rotation()]
        assert not any(a.overlaps(b) for a, b in combinations(level, 2))
