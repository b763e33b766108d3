"""A kind of task is one file."""

import ast
import subprocess
import sys

from multicourse.finetune.task.kind import KIND_NAMES
from tests.support import ROOT

FOLDERS = ("finetune", "src")


def names_a_kind(node):
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(names_a_kind, node.elts))
    return isinstance(node, ast.Constant) and node.value in KIND_NAMES


def test_no_code_compares_a_kind_with_its_name_or_keeps_a_table_of_kinds():
    found = []
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Compare():
                    parts = [node.left, *node.comparators]
                case ast.Dict():
                    parts = node.keys
                case ast.MatchValue() | ast.Assign(value=ast.Tuple() | ast.List() | ast.Set()):
                    parts = [node.value]
                case _:
                    parts = []
            if any(map(names_a_kind, parts)):
                found.append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert found == []


def test_reading_and_scoring_import_no_torch():
    code = """
import sys
import multicourse.finetune.predict.vote
from multicourse.finetune.task.kind import kind_specs
assert len(kind_specs()) >= 5 and not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
