"""The folder that ``pyro-crl fit`` writes."""

import os
import re
import tempfile
from pathlib import Path

import pandas as pd
from pandas.api.types import is_numeric_dtype

from .._posterior.posterior import Posterior

POSTERIOR = "posterior.safetensors"
FILES = ("edges.csv", "targets.csv", "latents.csv", "summary.txt", "report.html", POSTERIOR)
# What a spreadsheet would evaluate. A signed number is none.
FORMULA = re.compile(r"(?![+-][\d.]+\Z)\s*[=+\-@]")


def check(folder: Path, force: bool, inputs: list[Path]) -> None:
    """Refuse a folder that the result could not, or should not, be written to. It creates nothing."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ValueError(
            f"Nothing can be written in {str(nearest)!r} ({error.strerror}). Pass another folder as --out."
        ) from error
    for path in (folder / name for name in FILES if (folder / name).exists()):
        if path.is_dir() or any(each.exists() and each.samefile(path) for each in inputs):
            raise ValueError(
                f"{str(path)!r} is an input or a folder, and would be replaced. Pass another --out."
            )
        if not force:
            raise ValueError(
                f"{str(path)!r} exists. Pass another --out, or --force to replace the earlier result."
            )


def write(post: Posterior, folder: Path) -> None:
    """Write all files aside first, so that a failure leaves an earlier result whole."""
    targets = pd.DataFrame(
        post.target_probs, pd.Index(post.environments, name="environment"), post.latent_names
    )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as name:
        draft = Path(name)
        post.save(draft / POSTERIOR)
        _write_table(post.edges(), draft / "edges.csv", index=False)
        _write_table(targets, draft / "targets.csv")
        _write_table(post.to_frame(), draft / "latents.csv")
        (draft / "summary.txt").write_text(f"{post}\n", encoding="utf-8")
        post.report(draft / "report.html")
        for file in FILES:
            (draft / file).replace(folder / file)


def _write_table(table: pd.DataFrame, path: Path, index: bool = True) -> None:
    if index:
        table = table.reset_index(names=[name or "" for name in table.index.names], allow_duplicates=True)
    columns = [c if is_numeric_dtype(c) else c.astype(object).map(_as_text) for _, c in table.items()]
    header = [_as_text(name) for name in table.columns]
    pd.concat(columns, axis=1).to_csv(path, index=False, header=header, encoding="utf-8")


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
