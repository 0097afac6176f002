"""``pyro-crl demo``: a simulated system, inferred and shown beside its truth."""

from argparse import Namespace

import numpy as np

from .. import metrics
from .._infer import infer
from .._posterior.text import describe
from .._simulation.simulate import simulate


def run(args: Namespace) -> None:
    truth = simulate(weights=[[0, 3], [0, 0]], noise_scales=1, intervened_means=2, mixing="paper")
    print("Simulated V1 -> V2 behind a nonlinear mixing. Experiments A and B each intervene on one of them.")
    print("The fit sees the mixed rows only.\n", flush=True)
    names = ["control", "A", "B"]
    envs = dict(zip(names, truth.envs.values(), strict=True))
    post = infer(envs, observational="control", effort=args.effort)
    print(post, end="\n\n")

    true_latents = dict(zip(names, truth.latents.values(), strict=True))
    order = metrics.match(post.latents, true_latents)
    variables = ["V1", "V2"]
    table = [
        ("", "inferred", "truth"),
        (
            "graph",
            describe(post.map_graph[np.ix_(order, order)], variables),
            describe(truth.graph, variables),
        ),
    ]
    for name, inferred, true in zip(names[1:], post.target_probs[1:, order], truth.targets[1:], strict=True):
        table.append((f"target of {name}", variables[inferred.argmax()], variables[true.argmax()]))
    for label, inferred_text, true_text in table:
        print(f"{label:<14}{inferred_text:<12}{true_text}")
    print(f"\nCorrelation of inferred and true latents (MCC): {metrics.mcc(post.latents, true_latents):.3f}")
