"""Rows that are labelled as the mean, the sum or the like of the others."""

import pandas as pd

LABEL = r"(grand |sub-?)?totals?|sum|mean|average|avg|median|st(d|andard)?[. ]*(dev(iation)?|error)|std|sem"


def refuse_labelled(frame: pd.DataFrame, where: str) -> None:
    """Look for such a label in the index and in the first column."""
    for labels in [frame.index.get_level_values(-1), *(column for _, column in frame.iloc[:, :1].items())]:
        if pd.api.types.is_string_dtype(labels.dtype):
            text = pd.Series(labels.to_numpy(object), dtype="string[pyarrow]").fillna("")
            found = text.str.lower().str.strip(" :.").str.fullmatch(LABEL).to_numpy(bool)
            if 0 < found.mean() < 0.1:  # more of them are a category
                raise ValueError(
                    f"{where} has the label {text[found.argmax()]!r} on row {found.argmax() + 1}. Delete every row "
                    "that summarises others. If that one is a measurement, give it another label."
                )
