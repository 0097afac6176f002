"""One self-contained HTML page about a fit."""

import io
import warnings
from base64 import b64encode
from html import escape

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import markup
from .markup import table, tag
from .plots import canvas, diagrams, heat_maps, spreads, training
from .posterior import Posterior
from .summary import assumptions, outline

HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>pyro_crl report</title>
<style>
html { color: #222; background: #fff }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd }
table { border-collapse: collapse; margin: 1rem 0; display: block; overflow-x: auto }
th, td { text-align: left; vertical-align: top; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #eee }
td, pre, li { overflow-wrap: anywhere }
figure { margin: 1.2rem 0 } img { max-width: 100% } figcaption { color: #555; font-size: .9rem }
pre { background: #f5f5f5; padding: .8rem; white-space: pre-wrap }
.passed, .failed { display: block; padding: .7rem 1rem; border-left: 6px solid #0072b2; background: #e8f2f9 }
.failed { border-color: #d55e00; background: #fdeee3 }
</style></head><body>
"""
CHECKED = (
    "The checks ask whether the model fits held-out rows, untargeted mechanisms stay the same, targets are cut from "
    "their causes, restarts agree, and every latent has a strong enough experiment."
)
NAMING = (
    "Each dot is a hidden variable, or latent. Unless it was given a name, it takes that of the first experiment that "
    "targets it. It is signed so that this experiment raises it."
)
RIVAL = 0.01  # the least probability of a graph that is drawn


def page(post: Posterior) -> str:
    """It evaluates no mechanism, so it also works where a user's class is absent."""
    record = post._record
    call = "".join(f"    {name}={value},\n" for name, value in record.provenance.arguments.items())
    sizes = [(name, f"{len(z):,}") for name, z in zip(record.environments, record.latents, strict=True)]
    with canvas.detached():
        sections = {
            "Checks": [markup.verdict(post), *(tag("p", line) for line in (CHECKED, *assumptions(record)))],
            "Graph": [
                tag("p", NAMING),
                _picture(diagrams.graph(post), "Edges by probability, and the experiments on each latent."),
                markup.links(post),
                markup.edges(post),
                _rivals(post),
            ],
            "Targets": [_picture(heat_maps.targets(post), "Which latent each environment intervenes on.")],
            "Latents": [
                markup.latents(post),
                _picture(heat_maps.loadings(post), "How the columns respond when one latent rises by 1."),
                _picture(spreads.latents(post), "Each latent in each environment."),
            ],
            "Repeating the fit": [
                tag("pre", f"pyro_crl.infer(\n    envs,\n{call})"),
                table(["environment", "rows"], sizes),
                table(["software", "version"], record.provenance.software.items()),
                _picture(training.training(post), "The held-out loss in each stage of the fit."),
            ],
        }
    top = "<h1>Hidden variables and their causal graph</h1>" + "".join(
        tag("div", line) for line in outline(record)
    )
    body = "".join(f"<h2>{title}</h2>\n{''.join(parts)}\n" for title, parts in sections.items())
    return f"{HEAD}{top}{body}</body></html>\n"


def _rivals(post: Posterior) -> str:
    count = min(int((post.graph_probs >= RIVAL).sum()), 6 if len(post.latent_names) < 10 else 2)
    if count < 2:
        return tag("p", f"No {'other ' * count}graph has a probability of {RIVAL} or more.")
    caption = (
        "The most probable graphs. Against the first, a further edge is orange and a missing one dotted."
    )
    return _picture(diagrams.graphs(post, count), caption)


def _picture(drawn: Axes | Figure, caption: str) -> str:
    """Text stays text in the SVG, so the browser's fonts show any script."""
    figure, svg = drawn.get_figure(root=True), io.BytesIO()
    assert figure is not None
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pyro_crl"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{escape(caption)}">{tag("figcaption", caption)}</figure>'
