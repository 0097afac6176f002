"""The light tunnel, with a further experiment that barely moves any sensor."""

from pathlib import Path

from .light_tunnel import FILES, fit, read
from .study import Goal, Result, Study


def run(draw: int, folder: Path) -> Result:
    post, result = fit(draw, read(folder, FILES | {"l_11": "l_11_mid"}))
    return result | {"null_targets": float(post.target_probs[-1].sum())}


GOALS = [Goal("largest sum of its target probabilities", lambda table: table.null_targets.max(), most=0.5)]
STUDY = Study(run, range(11_000, 11_005), GOALS, data="light_tunnel", slow=True)
