"""Two independent latents, on 10,000 and on 200,000 rows: do more rows turn the flow's error into a link?"""

from functools import partial
from pathlib import Path

import pandas as pd

from pyro_crl import simulate

from .study import Goal, Result, Study, mixing, timed_fit, verdict

ROWS = (10_000, 200_000)


def run(draw: int, _: Path) -> Result:
    rows = ROWS[draw // 2 % 2]
    truth = simulate(rows=rows, weights=[[0, 0], [0, 0]], mixing=mixing(draw), seed=draw)
    post, seconds = timed_fit(truth.envs)
    link = post.links().iloc[0]
    return {"rows": rows, "link": link.probability, "verdict": link.verdict, "seconds": seconds} | verdict(
        post
    )


def unlinked(rows: int, table: pd.DataFrame) -> float:
    return float(table.verdict[table.rows == rows].eq("unlinked").sum())


GOALS = [
    Goal("most probable link", lambda table: table.link.max(), most=0.5),
    *(Goal(f"unlinked, on {rows:,} rows", partial(unlinked, rows), least=9) for rows in ROWS),
]
STUDY = Study(run, range(32_000, 32_020), GOALS, slow=True)
