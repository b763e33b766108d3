#!/bin/sh
# Set up, lint, check the types and run the tests. Options go to pytest.
set -eu
cd "$(dirname "$0")/.."
# Compile only the modules that get imported, a fifth of those installed, and only once for all the tests' processes.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=false sh scripts/setup.sh

.venv/bin/ruff check .
.venv/bin/ruff format --check .

# mypy cannot follow the folders that pyproject.toml maps into the package, so it gets them laid out as installed.
tree=build/types
rm -rf "$tree" && mkdir -p "$tree"
cp -Rp src/multicourse benchmarks "$tree"
cp -Rp configs courses ds_configs finetune pretrain "$tree/multicourse"
(cd "$tree" && ../../.venv/bin/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache multicourse benchmarks) \
    >"$tree.log" 2>&1 &

status=0
.venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 25 "$@" || status=$?
wait $! || { cat "$tree.log" && status=1; }
exit $status
