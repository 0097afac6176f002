"""The CRISPR screen of Papalexi et al. (2021), whole: 25 knock-outs and a control, as raw counts of 299 genes."""

from pathlib import Path

import pandas as pd

from .shifts import SIGN_GOAL, agreement
from .study import Goal, Result, Study, median_seconds, timed_fit, verdict
from .supervised import log_normalised

PATHWAY = ["IFNGR1", "IFNGR2", "JAK2", "STAT1"]
INERT = ["ATF2", "CAV1", "CD86", "ETV7", "IRF7", "MARCH8", "PDCD1LG2", "STAT5A"]


def run(draw: int, folder: Path) -> Result:
    cells = pd.read_csv(folder / "papalexi.csv.gz").drop(columns="guide")
    post, seconds = timed_fit(
        cells, env_column="target", observational="NT", covariates=["replicate"], seed=draw
    )
    probs = pd.DataFrame(post.target_probs, post.environments)
    shared = probs.loc[PATHWAY].sum().idxmax()
    genes = cells.drop(columns=["target", "replicate"])
    normalised = pd.DataFrame(log_normalised(genes.to_numpy()), columns=genes.columns)
    return (
        verdict(post)
        | agreement(post, dict(list(normalised.groupby(cells.target))), "NT")
        | {
            "latents": ", ".join(map(str, post.latent_names)),
            "pathway": float(probs.loc[PATHWAY, shared].min()),
            "smad4": float(probs.drop(columns=shared).loc["SMAD4"].max()),
            "inert": int(probs.loc[INERT].sum(axis=1).gt(0.5).sum()),
            "escape": float(1 - post.perturbed["IFNGR1"].mean()),
            "link": max(post.links().probability, default=0.0),
            "seconds": seconds,
            "text": post.summary(),
        }
    )


GOALS = [
    Goal("least probability in the interferon pathway", lambda t: t.pathway.min(), least=0.9),
    Goal("least probability of SMAD4 on another latent", lambda t: t.smad4.min(), least=0.9),
    Goal("most inert genes with a target", lambda t: t.inert.max(), most=1),
    Goal("least share of IFNGR1's cells that escape", lambda t: t.escape.min(), least=0.1),
    Goal("largest such share", lambda t: t.escape.max(), most=0.45),
    median_seconds(300),
    SIGN_GOAL,
]
STUDY = Study(run, range(1, 4), GOALS, data="screens", slow=True)
