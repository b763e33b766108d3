"""A kind of task is one file."""

import ast
import json
import shutil
import subprocess
import sys

from multicourse.finetune.kinds.base import kind_class
from multicourse.finetune.task.kind import KIND_NAMES, kind_spec
from tests.finetune.toys import DATA, write_rows
from tests.support import ROOT

FOLDERS = ("finetune", "pretrain", "src")
CLASS_NAMES = {owner.__name__ for name in KIND_NAMES for owner in (type(kind_spec(name)), kind_class(name))}
WITH_MORE_KINDS = """
import json, sys
from multicourse.finetune import kinds

folder, encoder, *names = sys.argv[1:]
kinds.__path__.append(f"{folder}/kinds")
import multicourse as mc

results = {}
for name in names:
    data, run = f"{folder}/{name.removeprefix('my_')}.jsonl", f"{folder}/{name}"
    options = {"model": encoder, "train": data, "kind": name, "steps": 2, "precision": "fp32"}
    summary = mc.finetune_model(mc.FinetuneSettings(**options, out=run))
    mc.predict_file(mc.PredictSettings(model=run, input=data, out=f"{run}.out.jsonl"))
    scored = mc.score_predictions(mc.ScoreSettings(data=data, kind=name, predictions=f"{run}.out.jsonl"))
    results[name] = [summary["lr"], summary["metrics"], sorted(summary), scored["metrics"]]
with open(f"{folder}/results.json", "w") as file:
    json.dump(results, file)
"""


def test_a_copy_of_a_kinds_file_under_another_name_is_the_same_kind(tmp_path, encoder):
    """So all that is particular to a kind is in its file, and nothing else needs to know of a new one."""
    (tmp_path / "kinds").mkdir()
    for name in KIND_NAMES:
        shutil.copy(ROOT / f"finetune/kinds/{name}.py", tmp_path / f"kinds/my_{name}.py")
        write_rows(tmp_path / f"{name}.jsonl", DATA[name](18))
    names = [f"{prefix}{name}" for name in KIND_NAMES for prefix in ("", "my_")]
    subprocess.run([sys.executable, "-c", WITH_MORE_KINDS, tmp_path, encoder, *names], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    for name in KIND_NAMES:
        assert results[f"my_{name}"] == results[name]
        assert (tmp_path / f"my_{name}.out.jsonl").read_text() == (tmp_path / f"{name}.out.jsonl").read_text()


def test_a_kind_has_behaviour_and_no_flags_for_others_to_test():
    owners = [owner for name in KIND_NAMES for owner in (kind_spec(name), kind_class(name))]
    public = [(owner, name) for owner in owners for name in dir(owner) if not name.startswith("_")]
    assert [name for owner, name in public if isinstance(getattr(owner, name), bool)] == []


def names_a_kind(node):
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(names_a_kind, node.elts))
    if isinstance(node, ast.Attribute):
        return node.attr in ("SPEC", "KIND") or (node.attr == "name" and names_a_kind(node.value))
    if isinstance(node, ast.Name):
        return node.id in CLASS_NAMES
    return isinstance(node, ast.Constant) and node.value in KIND_NAMES


def test_no_code_asks_which_kind_it_has():
    found = []
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Compare():
                    parts = [node.left, *node.comparators]
                case ast.Call(func=ast.Name(id="isinstance" | "issubclass")):
                    parts = node.args[1:]
                case ast.Dict():
                    parts = [key for key in node.keys if not isinstance(key, ast.Tuple)]  # a head and a problem type
                case ast.MatchValue():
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
