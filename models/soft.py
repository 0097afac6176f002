"""Soft interventions on two or three latents. In half of the systems they also change the target's weights."""

from pathlib import Path

import numpy as np

from pyro_crl import Simulation, simulate

from .calibration import size
from .claims import by_environments
from .study import Goal, Result, Study, mixing, timed_fit, verdict


def system(draw: int) -> Simulation:
    rng, n = np.random.default_rng([draw, 2]), size(draw)
    return simulate(
        n,
        rows=3000,
        interventions="soft",
        intervened_weights=rng.uniform(0, 0.6, n) if draw // 4 % 2 else None,
        intervened_scales=rng.uniform(0.5, 1.5, n),
        mixing=mixing(draw),
        seed=draw,
    )


def run(draw: int, _: Path) -> Result:
    truth = system(draw)
    post, seconds = timed_fit(truth.envs, interventions="soft")
    order, n = by_environments(post, truth), len(truth.graph)
    found = np.pad(post.model.targets[1:, 0].numpy(), ((0, 0), (0, len(order) - len(post.latent_names))))
    true = np.pad(truth.targets[1:], ((0, 0), (0, len(order) - n)))
    place = {name: order.tolist().index(i) for i, name in enumerate(post.latent_names)}
    linked, links = np.pad(truth.graph | truth.graph.T, (0, len(order) - n)), post.links()
    real = np.array(
        [linked[place[a], place[b]] for a, b in zip(links["first"], links["second"], strict=True)], bool
    )
    return verdict(post) | {
        "experiments": n,
        "placed": int((found[:, order] == true).all(1).sum()),
        "links": int(truth.graph.sum()),
        "found": int((links.verdict[real] == "linked").sum()),
        "denied": int((links.verdict[real] == "unlinked").sum()),
        "invented": int((links.verdict[~real] == "linked").sum()),
        "seconds": seconds,
    }


GOALS = [
    Goal("share of targets placed", lambda t: t.placed.sum() / t.experiments.sum(), least=0.95),
    Goal("true links called unlinked", lambda t: t.denied.sum(), most=0),
    Goal("false links called linked", lambda t: t.invented.sum(), most=0),
]
STUDY = Study(run, range(82_000, 82_020), GOALS, slow=True)
