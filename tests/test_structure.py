import ast
import inspect
from importlib.util import resolve_name
from pathlib import Path

import networkx as nx

import pyro_crl

PACKAGE = Path(pyro_crl.__file__).parent
# Data pass down this list, and a part may import only from those before it.
PARTS = [
    *("_isolation", "_memory", "_environments", "_model", "_simulation", "_inference", "_posterior"),
    *("_pictures", "_result", "_infer", "metrics", "plot", "_cli"),
]


def imports():
    """An edge from each file to each that it imports, even inside a function or only for its types."""
    files = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = nx.DiGraph()
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                start = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                whole = [f"{start}.{alias.name}" for alias in node.names]
                used = [each if each in files else start for each in whole]
            else:
                used = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            graph.add_edges_from((name, other) for other in used if other.split(".")[0] == "pyro_crl")
    graph.remove_node("pyro_crl.__init__")
    return graph


def test_imports_point_only_back_along_the_flow_of_data():
    graph = imports()
    assert ("pyro_crl._inference.fit", "pyro_crl._model.graphs") in graph.edges
    assert "pyro_crl" not in graph  # its public names come from the end of the list
    place = {name: PARTS.index(name.split(".")[1]) for name in graph}
    assert [(user, used) for user, used in graph.edges if place[used] > place[user]] == []


def test_no_files_import_each_other_in_a_circle():
    assert list(nx.simple_cycles(imports())) == []


def public(owner, prefix):
    own = [part for part in getattr(owner, "__mro__", []) if part.__module__.startswith("pyro_crl")]
    for name in getattr(owner, "__all__", None) or [
        name for part in own for name in vars(part) if name[0] != "_"
    ]:
        member = getattr(owner, name)
        yield f"{prefix}.{name}", member
        if inspect.ismodule(member) or inspect.isclass(member):
            yield from public(member, f"{prefix}.{name}")


def test_every_public_name_has_a_docstring():
    members = dict(public(pyro_crl, "pyro_crl"))
    assert {"pyro_crl.Posterior.graphs", "pyro_crl.plot.graph", "pyro_crl.Mechanism.law"} <= set(members)
    assert [name for name, member in members.items() if member is not None and not member.__doc__] == []


def test_the_reference_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs" / "reference.rst").read_text()
    assert [name for name in pyro_crl.__all__ if f":: pyro_crl.{name}\n" not in page] == []
