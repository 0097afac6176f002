"""What a fit says of links and assumptions, where the data are flawed or hold little."""

from pathlib import Path

import numpy as np

from pyro_crl import Simulation

from ..study import Result
from ..systems import clean, doubtful, flawed
from .calibration import by_environments, claims
from .recovery import score, timed_fit, verdict


def unlinked(truth: Simulation) -> Result:
    post, seconds = timed_fit(truth.envs)
    link = post.links().iloc[0]
    found = {
        "rows": len(truth.envs[0]),
        "link": link.probability,
        "verdict": link.verdict,
        "seconds": seconds,
    }
    return found | verdict(post)


def imperfect(draw: int, _: Path, effort: str = "default") -> Result:
    truth = flawed.imperfect(draw)
    post, seconds = timed_fit(truth.envs, effort=effort)
    link = max(post.links().probability, default=0.0)
    found = {"flaw": flawed.flaw(draw), "edge": bool(truth.graph.any()), "link": link, "seconds": seconds}
    return found | verdict(post)


def misspecified(draw: int, _: Path) -> Result:
    truth, kind = flawed.misspecified(draw), flawed.violation(draw)
    post, seconds = timed_fit(truth.envs, n_latents=2 if kind == "too few" else None)
    return {
        "kind": kind,
        "false_edge": claims(post, truth)["false_edge"],
        **verdict(post),
        "seconds": seconds,
    }


def common_cause(draw: int, _: Path) -> Result:
    truth, pair = flawed.common_cause(draw), flawed.confounded_pair(draw)[1]
    post, seconds = timed_fit(truth.envs)
    order, links = by_environments(post, truth), post.links()
    names = {post.latent_names[k] for k in order[pair] if k < len(post.latent_names)}
    own = links["first"].isin(names) & links["second"].isin(names)
    return score(post, truth, seconds) | {
        "confounded": max(links.confounded[own], default=0.0),
        "other_confounded": max(links.confounded[~own], default=0.0),
        **verdict(post),
    }


def split(draw: int, _: Path) -> Result:
    post, seconds = timed_fit(clean.split(draw))
    found = {"latents": len(post.latent_names), "false_edge": float(post.edge_probs.max(initial=0))}
    return found | verdict(post) | {"seconds": seconds}


def seeds(draw: int, _: Path) -> Result:
    truth = doubtful.chain()
    post, seconds = timed_fit(truth.envs, seed=draw)
    order = by_environments(post, truth)
    links = (post.edge_probs + post.edge_probs.T)[np.ix_(order, order)]
    return {f"link {i}{j}": float(links[i, j]) for i, j in ((0, 1), (1, 2), (0, 2))} | {"seconds": seconds}


def genericity(truth: Simulation) -> Result:
    post, seconds = timed_fit(truth.envs)
    noted = any(finding.check == "genericity" for finding in post.check().findings)
    return {"alpha": truth.weights[0, 1], "noted": noted, **score(post, truth, seconds), **verdict(post)}


def soft(truth: Simulation) -> Result:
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
