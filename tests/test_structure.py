import ast
import inspect
from importlib.util import resolve_name
from pathlib import Path

import pyro_crl

PACKAGE = Path(pyro_crl.__file__).parent
# Data pass down this list, and a part may import only from those before it.
PARTS = [
    *("_isolation", "_memory", "_environments", "_model", "_simulation", "_inference", "_posterior"),
    *("_infer", "metrics", "plot", "_cli"),
]


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            start = ""
            if isinstance(node, ast.ImportFrom):
                start = resolve_name("." * node.level + (node.module or ""), package) + "."
            names = [(start + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "pyro_crl")


def test_imports_point_only_back_along_the_flow_of_data():
    uses = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), part, path.name)
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py"
        for part in imported_parts(path)
    }
    assert ("_inference", "_model", "fit.py") in uses
    assert [use for use in uses if PARTS.index(use[1]) > PARTS.index(use[0])] == []


def public(owner, prefix):
    for name in getattr(owner, "__all__", None) or [name for name in vars(owner) if name[0] != "_"]:
        member = getattr(owner, name)
        yield f"{prefix}.{name}", member
        if inspect.ismodule(member) or inspect.isclass(member):
            yield from public(member, f"{prefix}.{name}")


def test_every_public_name_has_a_docstring():
    members = dict(public(pyro_crl, "pyro_crl"))
    assert {"pyro_crl.Posterior.graphs", "pyro_crl.plot.graph", "pyro_crl.Mechanism.law"} <= set(members)
    assert [name for name, member in members.items() if not member.__doc__] == []


def test_the_reference_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs" / "reference.rst").read_text()
    assert [name for name in pyro_crl.__all__ if f":: pyro_crl.{name}\n" not in page] == []
