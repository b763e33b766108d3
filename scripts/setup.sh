#!/bin/sh
# Make .venv and install the project into it, from the tested versions. Safe to run again.
set -eu
cd "$(dirname "$0")/.."

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

if ! is_recent .venv/bin/python || ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    for python in "${PYTHON:-python3}" python3.13 python3.12 python3.11 ""; do
        is_recent "$python" && break
    done
    if [ -z "$python" ]; then
        echo "error: multicourse needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
        exit 2
    fi
    "$python" -m venv --clear .venv
fi

wanted="$PWD $(cat requirements.txt pyproject.toml | cksum)"
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into .venv, which takes a few minutes." >&2
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement requirements.txt
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --editable .
    echo "$wanted" >.venv/installed
fi
