"""The README's picture: ``python -m models.overview docs/overview.png``."""

import sys

from matplotlib.figure import Figure

from pyro_crl import infer, plot, simulate
from pyro_crl._pictures.canvas import BLUE, GREY, ORANGE

SHOWN = 700  # rows an environment
STYLES = {"control": (GREY, "o"), "drug": (BLUE, "^"), "heat": (ORANGE, "s")}


def draw(path: str) -> None:
    targets = [[0, 0], [1, 0], [0, 1]]
    truth = simulate(rows=3000, weights=[[0.0, 1.2], [0.0, 0.0]], targets=targets, mixing="warp", seed=3)
    envs = dict(zip(STYLES, truth.envs.values(), strict=True))
    post = infer(envs, observational="control")

    figure = Figure((10, 3), layout="constrained")
    measured, found, graph = figure.subplots(1, 3, width_ratios=(1, 1, 1.2))
    for ax, tables in ((measured, envs), (found, post.latents)):
        for name, (colour, marker) in STYLES.items():
            ax.scatter(*tables[name][:SHOWN].T, s=5, color=colour, marker=marker, alpha=0.5, lw=0, label=name)
        ax.set(xticks=[], yticks=[])
    measured.set(title="what you measure", xlabel="column 0", ylabel="column 1")
    measured.legend(markerscale=3, frameon=False)
    found.set(title="the hidden variables", xlabel="the drug's target", ylabel="heat's target")
    plot.graph(post, ax=graph).set_title("their causal graph")
    graph.legend([], frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(sys.argv[1])
