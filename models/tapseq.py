"""The screen of Schraivogel et al. (2020), in which a random half of the 30 control guides pose as experiments."""

from pathlib import Path

import numpy as np
import pandas as pd

from .study import Goal, Result, Study, timed_fit, verdict

OWN_GENES = {"HS2": "HBE1"}  # an enhancer


def posing(draw: int, folder: Path) -> tuple[pd.DataFrame, list[str]]:
    cells = pd.read_csv(folder / "tapseq.csv.gz")
    guides = np.random.default_rng(draw).permutation(sorted(set(cells.guide[cells.target == "control"])))[:15]
    cells["target"] = cells.guide.where(cells.guide.isin(guides), cells.target)
    return cells.drop(columns=["cell", "guide"]), guides.tolist()


def run(draw: int, folder: Path) -> Result:
    cells, guides = posing(draw, folder)
    post, seconds = timed_fit(
        cells, env_column="target", observational="control", covariates=["batch"], seed=draw
    )
    targeted = pd.Series(post.target_probs.sum(1), post.environments)
    high = post.effects().set_index(["environment", "column"]).high
    targets = set(post.environments) - {"control", *guides}
    return verdict(post) | {
        "latents": ", ".join(map(str, post.latent_names)),
        "targeted": int(targeted[guides].gt(0.5).sum()),
        "lowered": int(sum(high[target, OWN_GENES.get(str(target), target)] < 0 for target in targets)),
        "likeliest": float(targeted[guides].max()),
        "link": max(post.links().probability, default=0.0),
        "seconds": seconds,
        "text": post.summary(),
    }


GOALS = [
    Goal("most posing guides with a target", lambda table: table.targeted.max(), most=1),
    Goal("fewest targets that lower their own gene", lambda table: table.lowered.min(), least=12),
]
STUDY = Study(run, range(10, 15), GOALS, data="screens", slow=True)
