"""The layers' order, the reference's coverage, and the notebooks."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import bayes_pips as bp

ROOT = Path(__file__).parent.parent
LAYERS = [
    "checks",
    "precision",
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
    "cli",
]


def test_each_layer_imports_only_from_those_before_it():
    for path in (ROOT / "bayes_pips").rglob("*.py"):
        layer = path.relative_to(ROOT / "bayes_pips").parts[0].removesuffix(".py")
        for imported in re.findall(r"(?:from|import) bayes_pips\.(\w+)", path.read_text(encoding="utf-8")):
            assert LAYERS.index(imported) <= LAYERS.index(layer), f"{path.name} imports {imported}"


def test_every_export_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    for module in (bp, bp.agents, bp.environments, bp.priors):
        for name in module.__all__:
            assert getattr(module, name) and re.search(rf"[`.]{name}\b", reference), name


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
