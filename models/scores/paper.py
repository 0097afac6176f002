"""The experiment in Appendix D of von Kügelgen et al. (2023), and its Figure 3."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_crl import metrics

from ..study import Result
from ..systems import clean
from .recovery import score, timed_fit

ROWS, UNSEEN = 10_000, 5_000
# The paper's "misaligned targets" is the reversed edge, and its two hypotheses without an edge are one.
HYPOTHESES = ("true", "reversed", "empty")


def run(draw: int, _: Path) -> Result:
    whole = clean.paper(draw, ROWS + UNSEEN)
    x, z = np.stack(list(whole.envs.values())), np.stack(list(whole.latents.values()))
    truth = replace(whole, envs=dict(enumerate(x[:, :ROWS])), latents=dict(enumerate(z[:, :ROWS])))
    post, seconds = timed_fit(truth.envs)

    result = {"alpha": truth.weights[0, 1], **score(post, truth, seconds)}
    names = {e: str(truth.targets[e].argmax()) for e in (1, 2)}
    for name, hypothesis in zip(HYPOTHESES, (truth.graph, truth.graph.T, truth.graph & False), strict=True):
        edges = {(str(i), str(j)): int(hypothesis[i, j]) for i, j in ((0, 1), (1, 0))}
        forced = timed_fit(truth.envs, targets=names, edge_prior=edges, mechanisms="linear", effort="quick")[
            0
        ]
        result[f"log_lik_{name}"] = np.mean([forced.log_prob(rows, e) for e, rows in enumerate(x[:, ROWS:])])
        result[f"mcc_{name}"] = metrics.mcc(
            forced.transform(x[:, ROWS:].reshape(-1, 2)), z[:, ROWS:].reshape(-1, 2)
        )
    return result


def figure_3(table: pd.DataFrame, folder: Path) -> None:
    mcc = pd.DataFrame({name: table[f"mcc_{name}"] for name in HYPOTHESES})
    gap = pd.DataFrame({name: table.log_lik_true - table[f"log_lik_{name}"] for name in HYPOTHESES[1:]})
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    labels = ("MCC on unseen rows", "log-likelihood below the true\ngraph's (nats an unseen row)")
    for axes, values, label in zip(figure.subplots(1, 2), (mcc, gap), labels, strict=True):
        print(f"\n{' '.join(label.split())}\n{values.agg(['min', 'median', 'max']).round(4)}")
        axes.violinplot(values, showmedians=True)
        axes.set_xticks(range(1, values.shape[1] + 1), [f"{name} graph" for name in values])
        axes.set_ylabel(label)
    figure.savefig(folder / "figure_3.png", dpi=110)
    print(f"\nFigure 3 is in {folder / 'figure_3.png'}")
