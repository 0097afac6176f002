"""Whether the first draw of each study has a confident false link, or is clearly worse than on record."""

from pathlib import Path

import pandas as pd

from pyro_crl._posterior.links import LINKED

RECORD = Path(__file__).with_name("regress.csv")
# How far each figure may move for the worse. Time is shown but not judged, as it depends on the machine.
SLACK = {"mcc": -0.01, "shd": 1, "expected_shd": 0.5, "false_edge": 0.5}


def compare(table: pd.DataFrame, record: pd.DataFrame) -> pd.DataFrame:
    """The figures of each study, with a column ``worse`` that names those that fell behind.

    No record excuses a false link.
    """
    now = table.set_index("study")
    change = now[list(SLACK)] - record.set_index("study").reindex(now.index)[list(SLACK)]
    worse = (change / pd.Series(SLACK) > 1).assign(false_link=~(now.false_link <= LINKED))
    names = [", ".join(worse.columns[row]) for row in worse.to_numpy()]
    return now[["draw", *SLACK, "false_link", "seconds"]].assign(worse=names).reset_index()
