"""The paper's Appendix D with both intervened means at 2. Condition (4.2) fails at a weight of 2, and holds at 3."""

from pathlib import Path

from pyro_crl import Simulation, simulate

from .study import Goal, Result, Study, mixing, score, timed_fit, verdict


def system(draw: int) -> Simulation:
    weights = [[0, 2 + draw // 2 % 2], [0, 0]]
    return simulate(weights=weights, noise_scales=1, intervened_means=2, mixing=mixing(draw), seed=draw)


def run(draw: int, _: Path) -> Result:
    truth = system(draw)
    post, seconds = timed_fit(truth.envs)
    noted = any(finding.check == "genericity" for finding in post.check().findings)
    return {"alpha": truth.weights[0, 1], "noted": noted, **score(post, truth, seconds), **verdict(post)}


GOALS = [
    Goal("draws with the note just where it is due", lambda t: (t.noted == (t.alpha == 2)).sum(), least=4)
]
STUDY = Study(run, range(27_000, 27_004), GOALS, slow=True)
