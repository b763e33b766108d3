import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import multicourse
from multicourse.cli import COMMANDS
from multicourse.config.settings import flag
from tests.support import ROOT, output_of, small_flags, start

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = {name.replace(".", "/"): ROOT / path for name, path in PROJECT["tool"]["setuptools"]["package-dir"].items()}
# From the ground up. A folder, or a file at the top, may import only those before it.
LAYERS = [
    *("errors", "console", "randomness", "config", "io", "train", "runs", "models"),
    *("courses", "pretrain.corpus", "pretrain.model", "pretrain", "pretrain.tools"),
    *("finetune.task", "finetune.kinds", "finetune.data", "finetune.model", "finetune.predict", "finetune.augment"),
    *("finetune", "finetune.multitask", "finetune.meta"),
    *("soup.scorers", "soup", "analysis", "workflows", "report", "workflows.pipeline", "selfcheck", "commands", "cli"),
]
# The stages meet only at a model folder.
APART = {("finetune", "pretrain"), ("finetune", "courses")}
ENTRY_POINTS = {"__init__", "__main__", "run"}


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def test_imports_point_one_way():
    wrong = []
    for package, folder in FOLDERS.items():
        for path in (path for path in folder.rglob("*.py") if path.stem not in ENTRY_POINTS):
            module = ".".join([*package.split("/")[1:], *path.relative_to(folder).with_suffix("").parts])
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("multicourse"):
                    for name in node.names:
                        target = f"{node.module}.{name.name}".removeprefix("multicourse.")
                        upwards = LAYERS.index(layer_of(target)) > LAYERS.index(layer_of(module))
                        if upwards or (module.split(".")[0], target.split(".")[0]) in APART:
                            wrong.append(f"{module} imports {target}")
    assert wrong == []


def test_no_file_beside_a_script_hides_a_library():
    names = {
        path.stem for folder in ("pretrain", "finetune", "scripts", "benchmarks") for path in (ROOT / folder).iterdir()
    }
    assert names.isdisjoint({*sys.stdlib_module_names, *metadata.packages_distributions()} - {"__pycache__"})


def test_every_public_name_resolves():
    assert [name for name in multicourse.__all__ if not hasattr(multicourse, name)] == []


def test_the_pinned_versions_meet_the_declared_ranges():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines[1:])}
    for group in (PROJECT["project"]["dependencies"], *PROJECT["project"]["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            assert pins[canonicalize_name(wanted.name)] in wanted.specifier


def test_the_docs_name_only_options_and_files_that_exist():
    options = {"--config", "--print-config", "--json", "--help"}
    for command in COMMANDS.values():
        options |= {flag(prefix + name) for name in command.settings.model_fields for prefix in ("", "no_")}
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text(encoding="utf-8").replace("\\\n", "")
        ours = re.findall(r"`(--[^`]*)`", text) + re.findall(r"(?:multicourse [a-z]+|run\.py) (--[^`\n]*)", text)
        assert set(re.findall(r"--[a-z][a-z0-9-]*\b", " ".join(ours))) <= options, page.name
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), page.name


def test_the_wheel_is_whole_and_runs_from_any_folder(corpus, tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--wheel-dir", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
        shipped = {name for name in wheel.namelist() if name.startswith("multicourse/")}
    assert shipped == {
        f"{package}/{path.relative_to(folder).as_posix()}"
        for package, folder in FOLDERS.items()
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }

    # A change to the installed preset shows that it, and not the checkout's, is read.
    with (installed / "multicourse/configs/pretrain/tiny.yaml").open("a") as preset:
        preset.write("seed: 77\n")
    command = [sys.executable, "-m", "multicourse", "pretrain", "--config", "tiny", *small_flags(corpus, out="run")]
    output_of(start(command, cwd=tmp_path, env={"PYTHONPATH": str(installed)}))
    assert "seed 77" in (tmp_path / "run/encoder/README.md").read_text()
