"""The shape of the package: what its import costs, and its names."""

import ast
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import phmr

PACKAGE = Path(__file__).parents[1] / "src/phmr"


def test_every_public_class_and_function_has_a_docstring():
    def iter_undocumented_names(body):
        for node in body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                is_overload = "overload" in map(ast.unparse, node.decorator_list)
                yield from [] if ast.get_docstring(node) or is_overload else [node.name]
                yield from iter_undocumented_names(node.body) if isinstance(node, ast.ClassDef) else ()

    trees = [ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py", recurse_symlinks=True)]
    assert [name for tree in trees for name in iter_undocumented_names(tree.body)] == []


def test_importing_phmr_imports_no_library_and_every_name_resolves():
    program = "import sys, phmr; print([m for m in sys.modules if m.startswith(('phmr.', 'numpy', 'pydantic'))])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
    assert [getattr(phmr, name).__name__ for name in phmr.__all__] == phmr.__all__


@pytest.mark.parametrize(
    "name",
    """
    flows:run flows:study flows:retrain flows:extract stages.compare:compare
    corpus.hiding:scene_of stages.check:check stages.predict:predict stages.workspace:Workspace
    stages.importing:import_tvqa stages.importing:import_show stages.portraits:portray stages.upkeep:verify
    stages.upkeep:export flows.end_to_end:run_flow flows.extraction:extract_flow flows.experiments:study_flow
    flows.retraining:retrain_flow
    """.split(),
)
def test_a_name_that_released_docs_show_is_where_they_say(name):
    assert callable(pkgutil.resolve_name(f"phmr.{name}"))
