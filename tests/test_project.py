"""The layers' order and the reference's coverage."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import bayes_pips as bp

ROOT = Path(__file__).parent.parent
LAYERS = [
    "checks",
    "memory",
    "progress",
    "precision",
    "cache",
    "tracing",
    "parallel",
    "mdp",
    "environments",
    "io",
    "inference",
    "alternative",
    "agents",
    "experiments",
    "diagnostics",
    "logs",
    "cli",
]


def test_each_layer_imports_only_from_those_before_it():
    for path in (ROOT / "bayes_pips").rglob("*.py"):
        layer = path.relative_to(ROOT / "bayes_pips").parts[0].removesuffix(".py")
        for imported in re.findall(r"(?:from|import) bayes_pips\.(\w+)", path.read_text(encoding="utf-8")):
            assert LAYERS.index(imported) <= LAYERS.index(layer), f"{path.name} imports {imported}"


def test_no_modules_import_each_other_in_a_circle():
    imports = {}
    for path in (ROOT / "bayes_pips").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        statements = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        imports[name] = {
            each for node in statements for alias in node.names for each in (node.module, f"{node.module}.{alias.name}")
        }
        imports[name].discard(name)
    assert set(TopologicalSorter(imports).static_order()) >= set(imports)


def test_every_export_has_a_docstring_for_the_reference():
    for module in (bp, bp.agents, bp.environments, bp.priors):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
