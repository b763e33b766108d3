#!/bin/sh
# Make .venv and install the project into it, from the tested versions. Safe to run again.
set -eu
cd "$(dirname "$0")/.."

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
pip_install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }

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
    # DeepSpeed is built from source, which fails on some systems. Only --deepspeed needs it.
    grep -v '^deepspeed' requirements.txt >.venv/requirements.txt
    pip_install --requirement .venv/requirements.txt
    pip_install --no-deps --editable .
    deepspeed=$(grep -o '^deepspeed==[0-9.]*' requirements.txt)
    if [ "$(uname -s)" != Linux ] || ! pip_install "$deepspeed"; then
        echo "warning: DeepSpeed was left out. All but --deepspeed works. To add it: pip install $deepspeed" >&2
    fi
    echo "$wanted" >.venv/installed
fi
