"""How the package's modules may depend on each other, beyond the layers that import-linter checks."""

import ast
import graphlib
import importlib
from collections import defaultdict

import pytest
from rig import ROOT

from trouper.algorithms.configs import ALGORITHMS

SOURCE = ROOT / "src"
PUBLIC = [
    "trouper",
    *(f"trouper.{name}" for name in ("algorithms", "distributions", "losses", "networks", "optim", "replay")),
]


def imports(path):
    """Each module and name that a file imports as it runs, in functions too."""
    nodes = [ast.parse(path.read_text())]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes += ast.iter_child_nodes(node)


def test_no_import_goes_in_a_circle():
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    graph = defaultdict(set)
    for name, path in paths.items():
        for module, member in imports(path):
            graph[name].add(f"{module}.{member}" if f"{module}.{member}" in paths else module)
        graph[name].discard(name)  # A file that is run as a script may import itself by its real name.
    assert "trouper.networks.torch_policy" in graph["trouper.networks.policies"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_built_in_algorithm_is_a_short_file_that_uses_only_public_names(name):
    path = SOURCE / "trouper" / "algorithms" / f"{name}.py"
    ours = [(module, member) for module, member in imports(path) if module.startswith("trouper")]
    assert len(path.read_text().splitlines()) < 200
    assert ours
    assert all(module in PUBLIC and member in importlib.import_module(module).__all__ for module, member in ours)


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_exists_and_is_documented(module):
    docs, found = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md")), importlib.import_module(module)
    assert [name for name in found.__all__ if not hasattr(found, name) or name not in docs] == []
