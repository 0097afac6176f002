"""The folder that ``pyro-crl fit`` writes."""

import os
import re
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from .._result import Posterior

POSTERIOR = "posterior.safetensors"
TABLES = ("targets", "effects", "loadings", "links", "edges", "latents", "perturbed")
FILES = (*(f"{name}.csv" for name in TABLES), "summary.txt", "report.html", POSTERIOR)
# What a spreadsheet would evaluate. A signed number is none.
FORMULA = re.compile(r"(?![+-][\d.]+\Z)\s*[=+\-@]")


def check(folder: Path, force: bool, inputs: list[Path]) -> None:
    """Refuse a folder that the result could not, or should not, be written to. It creates nothing."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        # Not tempfile's, which on Windows keeps trying in a folder that can't be written.
        probe = nearest / f".{uuid.uuid4().hex}"
        probe.touch(exist_ok=False)
        probe.unlink()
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


def write(post: Posterior, folder: Path, force: bool, images: Any = None) -> None:
    """All files or none. If that fails, an earlier result stays whole, and the message says where the new fit is."""
    draft = folder / f"fit-{uuid.uuid4().hex[:8]}"
    try:
        draft.mkdir(parents=True)  # mkdtemp's would be private, and on Windows its files would stay so
        post.save(draft / POSTERIOR)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        rescued = Path(tempfile.mkdtemp(prefix="pyro-crl-"), POSTERIOR)
        post.save(rescued)
        raise OSError(
            f"Nothing can be written in {str(folder)!r} ({error}). The fit is in {str(rescued)!r}."
        ) from error
    try:
        _write_rest(post, draft, images)
        check(folder, force, [])  # another run may have finished meanwhile
        _install(draft, folder)
    except Exception as error:
        raise OSError(
            f"The new fit is in {str(draft)!r}, as it could not be put in {str(folder)!r} ({error}). Close any program "
            "that has a file open there, and move the new files up."
        ) from error
    shutil.rmtree(draft, ignore_errors=True)


def _write_rest(post: Posterior, draft: Path, images: Any) -> None:
    targets = pd.DataFrame(
        post.target_probs, pd.Index(post.environments, name="environment"), post.latent_names
    )
    for name, table in {"links": post.links(), "edges": post.edges()}.items():
        _write_table(table, draft / f"{name}.csv", index=False)
    if post._record.encoder is None:
        _write_table(post.effects(), draft / "effects.csv", index=False)
        _write_table(post.loadings(), draft / "loadings.csv")
    _write_table(targets, draft / "targets.csv")
    rows = post.to_frame()
    _write_table(rows, draft / "latents.csv")
    _write_table(rows.iloc[:, :1].assign(perturbed=post._perturbed_in_order), draft / "perturbed.csv")
    (draft / "summary.txt").write_text(f"{post}\n", encoding="utf-8")
    post.report(draft / "report.html", images=images)


def _install(draft: Path, folder: Path) -> None:
    """Put copies of the draft's files in the folder. If one fails, put back what was there."""
    earlier, staged, done = draft / "earlier", draft / "staged", []
    earlier.mkdir()
    try:
        for name in FILES:
            if (folder / name).exists():
                shutil.copy2(folder / name, earlier / name)
            if (draft / name).exists():
                shutil.copyfile(draft / name, staged)
                staged.replace(folder / name)
            else:  # a fit of images has fewer tables, and an earlier fit's must not pass for its own
                (folder / name).unlink(missing_ok=True)
            done.append(name)
    except BaseException:
        for name in done:
            if (earlier / name).exists():
                (earlier / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        staged.unlink(missing_ok=True)
        shutil.rmtree(earlier, ignore_errors=True)
        raise


def _write_table(table: pd.DataFrame, path: Path, index: bool = True) -> None:
    if index:
        table = table.reset_index(names=[name or "" for name in table.index.names], allow_duplicates=True)
    columns = [c if is_numeric_dtype(c) else c.astype(object).map(_as_text) for _, c in table.items()]
    header = [_as_text(name) for name in table.columns]
    pd.concat(columns, axis=1).to_csv(path, index=False, header=header, encoding="utf-8")


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
